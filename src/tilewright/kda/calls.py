"""What the public functions of KDA and of Gated DeltaNet do alike with FLA's arguments."""

import enum
import itertools
import warnings
from typing import Any

import torch
from torch import Tensor

from tilewright.kda import op
from tilewright.kda.check import check_types
from tilewright.kda.context_parallel import exchange
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.runtime.checks import check_boundaries
from tilewright.runtime.tensors import cdiv


class _Unspecified(enum.IntEnum):
    """FLA's default of False, such that we can tell whether the caller chose it."""

    FALSE = 0


UNSPECIFIED: Any = _Unspecified.FALSE


def prefill(
    inputs: KdaInputs[Tensor],
    options: KdaOptions,
    backend: str,
    process_group: "torch.distributed.ProcessGroup | None",
    cu_seqlens_cpu: Tensor | None,
    use_graph: bool,
) -> tuple[Any, ...]:
    """Returns the output, the final states, and the intermediate states if the options want them."""
    if process_group is not None:
        return exchange.call(inputs, options, backend, process_group)
    if not options.history_spacing:
        return op.call(inputs, options, backend, 0)[:2]

    chunks = _count_chunks(inputs, cu_seqlens_cpu, options.history_spacing, use_graph)
    out, final_state, history = op.call(inputs, options, backend, len(inputs.q) * chunks)
    assert history is not None
    return out, final_state, history.unflatten(0, (len(inputs.q), chunks))


def check_prefill_arguments(cp_context: object, chunk_size: int) -> None:
    if cp_context is not None:
        raise NotImplementedError("cp_context is not supported: for context parallelism, pass process_group")
    if not isinstance(chunk_size, int) or chunk_size <= 0 or chunk_size % 16:
        raise ValueError(f"chunk_size must be a positive multiple of 16, got {chunk_size!r}")


def state_layout(
    state_v_first: bool, transpose_state_layout: bool | None, state_indices: Tensor | None
) -> bool:
    if transpose_state_layout is not None:
        if state_v_first:
            raise ValueError("pass state_v_first or its old name transpose_state_layout, not both")
        warnings.warn("transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=3)
        return bool(transpose_state_layout)
    if state_indices is not None and state_v_first is UNSPECIFIED:
        raise ValueError("state_indices needs state_v_first=True or False: no shape tells a pool's layout")
    return bool(state_v_first)


def _count_chunks(
    inputs: KdaInputs[Tensor], cu_seqlens_cpu: Tensor | None, chunk_size: int, use_graph: bool
) -> int:
    """NT, the number of intermediate states in one batch entry."""
    check_types(inputs)
    if inputs.q.ndim != 4 or (inputs.cu_seqlens is not None and inputs.cu_seqlens.ndim != 1):
        return 0  # the call's checks will say what is wrong
    tokens = inputs.q.shape[1]
    if inputs.cu_seqlens is None:
        return cdiv(tokens, chunk_size)
    if use_graph:
        return max(cdiv(tokens, chunk_size) + len(inputs.cu_seqlens) - 2, 0)
    if not isinstance(cu_seqlens_cpu, Tensor | None):
        raise TypeError(f"cu_seqlens_cpu must be a torch.Tensor, got {type(cu_seqlens_cpu).__name__}")
    if cu_seqlens_cpu is not None and cu_seqlens_cpu.shape != inputs.cu_seqlens.shape:
        raise ValueError(
            f"cu_seqlens_cpu must have the shape of cu_seqlens, {list(inputs.cu_seqlens.shape)}, "
            f"got {list(cu_seqlens_cpu.shape)}"
        )
    source = inputs.cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    if source.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "in a CUDA graph, return_intermediate_states needs use_graph=True or cu_seqlens_cpu"
        )
    boundaries = source.tolist()
    check_boundaries("cu_seqlens" if cu_seqlens_cpu is None else "cu_seqlens_cpu", boundaries, tokens)
    return sum(cdiv(end - start, chunk_size) for start, end in itertools.pairwise(boundaries))
