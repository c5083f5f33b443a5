"""The SGLang plugin: with `TILEWRIGHT_SGLANG=1`, the prefill of every KDA layer runs on `chunk_kda`.

SGLang's list of KDA kernels is closed, so Tilewright takes over the prefill of its default one, "triton".
Decode stays SGLang's: it already works in place on the pool, and where it can it fuses the convolution and
the norm.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations.hosts import announce
from tilewright.integrations.plugins import Plugin, Seam
from tilewright.kda.api import chunk_kda
from tilewright.runtime.device import default_device, describe_device
from tilewright.runtime.log import logger

PLUGIN = Plugin(host="sglang", tested="1.0.1")

_ATTENTION = "sglang.srt.layers.attention"
BACKEND_FACTORY = Seam(
    f"{_ATTENTION}.attention_registry", "_create_linear_attention_backend", "runner fallback"
)
"""What is hooked. A hook imports its target's module, and `KDAAttnBackend`'s would initialise CUDA."""
HOOKS = Seam("sglang.srt.plugins.hook_registry", "HookRegistry.register")
BACKEND = Seam(f"{_ATTENTION}.linear.kda_backend", "KDAAttnBackend")
EXTEND = Seam(
    f"{_ATTENTION}.linear.kernels.kda_triton",
    "TritonKDAKernel.extend",
    "self q k v g beta ssm_states cache_indices query_start_loc A_log dt_bias lower_bound beta_is_raw "
    "return_intermediate_states chunk_indices chunk_offsets track_chunk_idx track_state",
)
SETTINGS = Seam("sglang.srt.runtime_context", "get_exec", "")

TRACK_CHUNK = 64
"""Tokens in the chunks that `track_chunk_idx` counts."""

Results = Tensor | tuple[Tensor, None]


def register() -> None:
    """The entry point. SGLang calls it early in each of its processes, most of which build no model."""
    if PLUGIN.is_on and PLUGIN.fits([HOOKS, BACKEND_FACTORY]):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(BACKEND_FACTORY.path, _plug_into, HookType.AFTER)


@torch.no_grad()  # A_log and dt_bias are parameters, and the stock kernel runs in any grad mode
def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_is_raw: bool = False,
    return_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    batch_invariant: bool = False,
    **hints_for_other_kernels: Any,
) -> Results:
    """`chunk_kda` with the arguments and results of `TritonKDAKernel.extend`."""
    out, _ = chunk_kda(
        q,
        k,
        v,
        g,
        beta,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=A_log is not None,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=beta_is_raw,
        cu_seqlens=query_start_loc,
        initial_state=ssm_states,
        state_indices=cache_indices,
        state_v_first=True,
        snapshot_offsets=None if track_chunk_idx is None else track_chunk_idx * TRACK_CHUNK,
        snapshot_states=track_state,
        batch_invariant=batch_invariant,
    )
    # The radix cache asks for every chunk's state, but reads only `track_state` and the pool.
    return (out, None) if return_intermediate_states else out


def take_over(stock_extend: Callable[..., Any], batch_invariant: bool) -> Callable[..., Any]:
    """The replacement for a kernel's `extend`."""

    def extend(*tensors: Tensor, **arguments: Any) -> Any:
        if arguments.get("is_spec_decode"):  # a draft's tokens, which SGLang keeps from other kernels too
            return stock_extend(*tensors, **arguments)
        return prefill(*tensors, **arguments, batch_invariant=batch_invariant)

    return extend


def _plug_into(backend: Any, *factory_arguments: Any) -> None:
    if not (PLUGIN.fits([BACKEND]) and isinstance(backend, BACKEND.resolve())):
        return
    if not PLUGIN.may_replace(describe_device(default_device()).arch, [EXTEND, SETTINGS]):
        return
    try:
        kernel = backend.kernel_dispatcher.extend_kernel
        batch_invariant = SETTINGS.resolve()().deterministic.enable_deterministic_inference
    except AttributeError as error:
        PLUGIN.stand_down(str(error))
        return
    from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel

    if type(kernel) is not TritonKDAKernel:
        logger.warning(
            "SGLang's KDA prefill runs on %s; for Tilewright, pass --linear-attn-prefill-backend triton",
            type(kernel).__name__,
        )
        return
    # The kernel object stays: it serves decode and verification too, its class is what lets SGLang capture
    # prefill graphs, and it declares `supports_track_state_snapshot`.
    kernel.extend = take_over(kernel.extend, batch_invariant)
    announce("SGLang's KDA prefill runs on Tilewright; decode and speculation stay on SGLang's kernels")
