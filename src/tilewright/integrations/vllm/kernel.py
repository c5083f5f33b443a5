"""Replacements for the delta rule of vLLM's layers, for the batches that no core takes.

vLLM's lists of backends are closed, so these take the place of the one called "triton", which every layer
has. The layer still convolves, gathers the states, scatters them back and files the checkpoints.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.integrations.hosts import announce
from tilewright.kda.api import chunk_kda
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule

Results = tuple[Tensor, Tensor | None]
"""The output, and the final states as [N, H, V, K] in float32."""


def snapshot_offsets(checkpoint_offsets: Tensor) -> Tensor:
    """vLLM's "no checkpoint" is 0, which here would ask for a copy of the initial state."""
    return checkpoint_offsets.masked_fill(checkpoint_offsets == 0, -1)


def _run(
    delta_rule: Callable[..., Any],
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    **arguments: Any,
) -> Results:
    """The delta rule with vLLM's state layout and its prefix-cache checkpoints."""
    offsets = None if checkpoint_offsets is None else snapshot_offsets(checkpoint_offsets)
    out, final_state = delta_rule(
        **arguments, state_v_first=True, snapshot_offsets=offsets, snapshot_states=checkpoint_state
    )
    return out, final_state


def prefill(**arguments: Any) -> Results:
    announce("vLLM's KDA prefill runs on Tilewright")
    return _run(chunk_kda, **arguments)


def qwen_prefill(*, chunk_offsets: Any = None, core_attn_out: Any = None, **arguments: Any) -> Results:
    """Qwen's layer hands over ready inputs, and uses the output that is returned."""
    announce("vLLM's Gated DeltaNet prefill runs on Tilewright")
    return _run(chunk_gated_delta_rule, **arguments)


def kimi_prefill(*, raw_g: Tensor, raw_beta: Tensor, g_bias: Tensor, **arguments: Any) -> Results:
    """Kimi's layers activate neither the gate nor beta."""
    arguments |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return prefill(g=raw_g, beta=raw_beta, dt_bias=g_bias, **arguments)


def glm_prefill(
    *, raw_g: Tensor, g_bias: Tensor, safe_gate: bool, lower_bound: float, **arguments: Any
) -> Results:
    """GLM's layer activates beta alone, and its bound counts only under `safe_gate`."""
    bound = lower_bound if safe_gate else None
    return prefill(g=raw_g, dt_bias=g_bias, use_gate_in_kernel=True, lower_bound=bound, **arguments)
