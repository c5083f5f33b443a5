"""A call's arguments, and their checks."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from tilewright.runtime.tensors import Buffer, TensorSpec, check_devices, check_dtype

T = TypeVar("T")
TAPS = 12


class AntiAliasedInputs(NamedTuple, Generic[T]):
    """x is [B, C, T]. Each filter is [1, 1, `TAPS`], and alpha and beta are [C]."""

    x: T
    up: T
    down: T
    alpha: T
    beta: T | None


class AntiAliasedOptions(NamedTuple):
    logscale: bool
    numbers: tuple[float, ...] = ()


@dataclass(frozen=True)
class AntiAliasedProblem:
    inputs: AntiAliasedInputs[TensorSpec]
    logscale: bool

    @property
    def device(self) -> torch.device:
        return self.inputs.x.device

    def buffers(self) -> tuple[Any, ...]:
        """A kernel's first arguments. A program takes the inputs, each dense, and then the output."""
        x, up, down, *parameters = (Buffer(n, y.dtype, y.aligned) for n, y in enumerate(self.inputs) if y)
        return x, up, down, tuple(parameters), Buffer(len(self.inputs), x.dtype)


def check(inputs: AntiAliasedInputs[Any]) -> None:
    """Takes tensors or specs."""
    if len(shape := list(inputs.x.shape)) != 3 or shape[2] == 0:
        raise ValueError(f"x must have shape [B, C, T] with at least one sample, got {shape}")
    shapes = shape, [1, 1, TAPS], [1, 1, TAPS], shape[1:2], shape[1:2]
    for name, given, want in zip(inputs._fields, inputs, shapes, strict=True):
        if given is not None:
            check_dtype(name, given.dtype)
            if list(given.shape) != want:
                raise ValueError(f"{name} must have shape {want}, got {list(given.shape)}")
    check_devices(inputs._fields, inputs)
