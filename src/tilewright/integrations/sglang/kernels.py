"""Tilewright's ops, with the arguments and results of SGLang's prefill kernels."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kda.api import chunk_kda
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule
from tilewright.runtime.warm_up import warming_up
from tilewright.short_conv.api import causal_conv1d

TRACK_CHUNK = 64
"""The tokens in the chunks that `track_chunk_idx` counts, unless the model says otherwise."""


def take_over(
    stock_extend: Callable[..., Any], prefill: Callable[..., Any], **settings: Any
) -> Callable[..., Any]:
    """Returns the replacement for a kernel's `extend`."""
    is_warm = False

    def extend(*tensors: Tensor, **arguments: Any) -> Any:
        nonlocal is_warm
        if _is_for_stock(**arguments):
            return stock_extend(*tensors, **arguments)
        if not torch.compiler.is_compiling() and not is_warm:
            _warm_up(prefill, tensors, arguments | settings)
            is_warm = True
        return prefill(*tensors, **arguments, **settings)

    return extend


def _is_for_stock(
    is_spec_decode: bool = False,
    output_indices: Tensor | None = None,
    inplace_update: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    **others: Any,
) -> bool:
    """SGLang keeps a draft's tokens from other kernels too. The other options serve multi-item scoring."""
    return is_spec_decode or output_indices is not None or not (inplace_update and use_qk_l2norm_in_kernel)


def _warm_up(prefill: Callable[..., Any], tensors: tuple[Tensor, ...], arguments: dict[str, Any]) -> None:
    """Makes the call without snapshots and with them, on a pool of its own that holds the first sequence.

    The first call comes from SGLang's own warm-up, whose prompt is too short to have a snapshot.
    """
    pool, padding = arguments["ssm_states"][:1].clone(), torch.full_like(arguments["cache_indices"], -1)
    arguments = arguments | {"ssm_states": pool, "cache_indices": F.pad(padding[1:], (1, 0))}
    snapshots = pool.new_empty(len(padding), *pool.shape[1:], dtype=torch.float32)
    with warming_up():
        for chunks, states in ((None, None), (padding.int(), snapshots)):
            prefill(*tensors, **arguments | {"track_chunk_idx": chunks, "track_state": states})


def kda_prefill(
    *tensors: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_is_raw: bool = False,
    return_intermediate_states: bool = False,
    **arguments: Any,
) -> Tensor | tuple[Tensor, None]:
    """`TritonKDAKernel.extend`, which takes q, k, v, the gate and beta."""
    gate = {
        "use_gate_in_kernel": A_log is not None,
        "A_log": A_log,
        "dt_bias": dt_bias,
        "lower_bound": lower_bound,
    }
    out = _run_on_pool(chunk_kda, tensors, gate | {"use_beta_sigmoid_in_kernel": beta_is_raw}, **arguments)
    # The radix cache asks for every chunk's state, but reads only `track_state` and the pool.
    return (out, None) if return_intermediate_states else out


def gdn_prefill(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, **arguments: Any
) -> tuple[Tensor, None, None]:
    """`TritonGDNKernel.extend`. The gate and beta come raw, except in a prefill graph."""
    gate = {}
    if g is None:
        g, beta = arguments["a"][None], arguments["b"][None]
        gate = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        gate |= {name: arguments[name] for name in ("A_log", "dt_bias")}
    return _run_on_pool(chunk_gated_delta_rule, (q, k, v, g, beta), gate, **arguments), None, None


@torch.no_grad()  # A_log and dt_bias are parameters, and the stock kernels run in any grad mode
def _run_on_pool(
    delta_rule: Callable[..., Any],
    tensors: tuple[Any, ...],
    gate: dict[str, Any],
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    track_chunk: int = TRACK_CHUNK,
    batch_invariant: bool = False,
    **hints_for_other_kernels: Any,
) -> Tensor:
    return delta_rule(
        *tensors,
        **gate,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=query_start_loc,
        initial_state=ssm_states,
        state_indices=cache_indices,
        state_v_first=True,
        snapshot_offsets=None if track_chunk_idx is None else track_chunk_idx * track_chunk,
        snapshot_states=track_state,
        batch_invariant=batch_invariant,
    )[0]


@torch.no_grad()
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | None,
    output_split_size: int = 0,
    **hints_for_other_kernels: Any,
) -> Tensor:
    """`causal_conv1d_fn`, whose input and output are [channels, T], or with a split [parts, T, channels]."""
    y, _ = causal_conv1d(
        x.T[None],
        weight,
        bias,
        initial_state=conv_states,
        activation=activation,
        cu_seqlens=query_start_loc,
        state_indices=cache_indices,
        has_initial_state=has_initial_state,
    )
    return torch.stack(y[0].split(output_split_size, dim=-1)) if output_split_size else y[0].T
