"""The checks of arguments that several ops share. Each error names the argument."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright.runtime.tensors import FLOATS, TensorSpec, check_devices, check_dtype

INDICES = (torch.int32, torch.int64)
INDEX_DTYPES = dict.fromkeys(
    ["cu_seqlens", "state_indices", "snapshot_offsets", "snapshot_indices"], INDICES
) | {"has_initial_state": (torch.bool, torch.uint8, torch.int8, *INDICES)}
"""The dtypes that the index tensors may have. Every other tensor is floating-point."""


def check_tensors(names: Iterable[str], values: Iterable[Any], required: Sequence[str]) -> None:
    """Every value must be a tensor, or None if it is not required."""
    for name, x in zip(names, values, strict=True):
        if not isinstance(x, torch.Tensor) and (x is not None or name in required):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")


def check_dtypes_and_devices(names: Sequence[str], specs: Sequence[Any], required: Sequence[str]) -> None:
    """Takes tensors or specs. Each must have a dtype that suits its name, and the device of the first."""
    for name, spec in zip(names, specs, strict=True):
        if spec is not None:
            check_dtype(name, spec.dtype, INDEX_DTYPES.get(name, FLOATS))
        elif name in required:
            raise TypeError(f"{name} must be a torch.Tensor, got None")
    check_devices(names, specs)


def expect_shape(name: str, spec: TensorSpec, axes: str, shape: Sequence[int]) -> None:
    if list(spec.shape) != list(shape):
        raise ValueError(f"{name} must have shape {axes} = {list(shape)}, got {list(spec.shape)}")


def check_writable(name: str, spec: TensorSpec | None) -> None:
    if spec and any(size > 1 and step == 0 for size, step in zip(spec.shape, spec.strides, strict=True)):
        raise ValueError(f"{name} is written, so it cannot be an expanded view; got strides {spec.strides}")


def refuse_negated(**buffers: torch.Tensor | None) -> None:
    for name, x in buffers.items():
        if x is not None and not torch.compiler.is_compiling() and x.is_neg():
            raise TypeError(f"{name} is written, so it cannot be a negated view")


def count_sequences(name: str, batch: int, cu_seqlens: TensorSpec | None) -> int:
    """The number of sequences in the tensor called `name`, whose first axis has `batch` entries."""
    if cu_seqlens is None:
        return batch
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(shape)}")
    if batch != 1:
        raise ValueError(
            f"with cu_seqlens, {name} must pack its sequences in a batch of 1, got a batch of {batch}"
        )
    return shape[0] - 1


def check_boundaries(name: str, boundaries: list[int], tokens: int) -> None:
    """Checks sequence boundaries that are on the host anyway. On a GPU the kernels clamp them instead."""
    previous = 0
    for index, boundary in enumerate(boundaries):
        if not previous <= boundary <= tokens:
            raise ValueError(
                f"{name} must never decrease and must lie between 0 and T = {tokens}, "
                f"got {name}[{index}] = {boundary}" + (f" after {previous}" if index else "")
            )
        previous = boundary
