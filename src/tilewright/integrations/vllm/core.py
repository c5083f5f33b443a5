"""The core of a layer's prefill: the convolution, the delta rule and the gated norm, on vLLM's pools.

Each function takes the layer, vLLM's metadata for a batch with no speculative tokens, and the arguments of
the method that it replaces. Those can have more rows than the batch has tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.integrations.vllm.kernel import snapshot_offsets
from tilewright.kda.api import chunk_kda
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule
from tilewright.norms.dispatch import normalize_in_place
from tilewright.short_conv.api import causal_conv1d


def kimi_core(
    layer: Any, batch: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    qkv, gate = (
        _convolve_packed(layer, batch, mixed_qkv),
        _raw_gate(layer, lower_bound=layer.gate_lower_bound),
    )
    _normalize(layer.o_norm, _attend(chunk_kda, layer, batch, qkv, g1, beta, core_attn_out, gate), g2)


def glm_core(
    layer: Any,
    batch: Any,
    qkv_proj_states: Tensor,
    g1: Tensor,
    beta: Tensor,
    core_attn_out: Tensor,
    g2: Tensor,
) -> None:
    qkv = _convolve_packed(layer, batch, qkv_proj_states)
    gate = _raw_gate(layer, lower_bound=layer.kda_lower_bound if layer.kda_safe_gate else None)
    out = _attend(chunk_kda, layer, batch, qkv, g1, beta, core_attn_out, gate)
    if layer._norm_in_forward:  # otherwise the caller applies it
        _normalize(layer.o_norm, out, g2)


def bailing_core(
    layer: Any,
    batch: Any,
    q_proj_states: Tensor,
    k_proj_states: Tensor,
    v_proj_states: Tensor,
    g1: Tensor,
    beta: Tensor,
    core_attn_out: Tensor,
) -> None:
    """The caller activates the gate and beta, and applies the norm."""
    convolutions, windows = (
        (layer.q_conv1d, layer.k_conv1d, layer.v_conv1d),
        _windows_of(layer).chunk(3, dim=1),
    )
    parts = zip((q_proj_states, k_proj_states, v_proj_states), convolutions, windows, strict=True)
    qkv = [_convolve(layer, batch, *part) for part in parts]
    _attend(chunk_kda, layer, batch, qkv, g1, beta, core_attn_out, {})


def qwen_core(layer: Any, batch: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    """The caller applies the norm, which it may fuse with the quantisation that follows."""
    qkv = _convolve_packed(layer, batch, mixed_qkv, layer.activation)
    gate = _raw_gate(layer, allow_neg_eigval={1.0: False, 2.0: True}[layer.beta_scale])
    _attend(chunk_gated_delta_rule, layer, batch, qkv, a[None], b[None], core_attn_out[None], gate)


class Indices(NamedTuple):
    """A batch's indices in Tilewright's terms. All the layers of a cache group share them."""

    blocks: Tensor
    """vLLM's own indices, from which the others were made."""
    slots: Tensor
    """Indices into a pool without its first block. That is vLLM's null block, which so becomes padding."""
    snapshots: dict[str, Tensor]
    """The delta rule's arguments for the batch's checkpoints, if it has any."""


def _indices_of(batch: Any) -> Indices:
    """vLLM copies one group's metadata for the next, with other blocks, so the kept ones are checked."""
    blocks, kept = batch.non_spec_state_indices_tensor, getattr(batch, "tilewright_indices", None)
    if kept is None or kept.blocks is not blocks:
        kept = batch.tilewright_indices = Indices(blocks=blocks, slots=blocks - 1, snapshots={})
        if (checkpoint := batch.checkpoint) is not None:
            kept.snapshots["snapshot_offsets"] = snapshot_offsets(checkpoint.checkpoint_offsets)
            kept.snapshots["snapshot_indices"] = checkpoint.state_indices - 1
    return kept


def _sequences_of(batch: Any) -> dict[str, Any]:
    return {
        "cu_seqlens": batch.non_spec_query_start_loc,
        "state_indices": _indices_of(batch).slots,
        "has_initial_state": batch.has_initial_state,
    }


def _windows_of(layer: Any) -> Any:
    """The convolution's pool, as [blocks, channels, tokens]."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    return layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT


def _convolve(
    layer: Any, batch: Any, x: Tensor, conv: Any, windows: Tensor, activation: str | None = "silu"
) -> Tensor:
    """Takes [T, channels], and returns [1, T, channels]. It also gives each checkpoint its last inputs."""
    x = x[: batch.num_actual_tokens]
    earlier = windows[1:, :, : conv.weight.shape[-1] - 1]  # any further columns are for draft tokens
    y, _ = causal_conv1d(
        x[None], conv.weight, conv.bias, initial_state=earlier, activation=activation, **_sequences_of(batch)
    )
    if batch.checkpoint is not None:
        layer._checkpoint_exporter.export(
            batch.checkpoint, raw_qkv=x, conv_state=windows, cu_seqlens=batch.non_spec_query_start_loc
        )
    return y


def _convolve_packed(
    layer: Any, batch: Any, qkv: Tensor, activation: str | None = "silu"
) -> Sequence[Tensor]:
    mixed = _convolve(layer, batch, qkv, layer.conv1d, _windows_of(layer), activation)
    _, heads, value_dim, _ = layer.kv_cache[1].shape
    key_channels = (mixed.shape[-1] - heads * value_dim) // 2
    return mixed.split_with_sizes([key_channels, key_channels, heads * value_dim], dim=-1)


def _raw_gate(layer: Any, **form: Any) -> dict[str, Any]:
    """The delta rule's arguments for a gate and a beta that are not yet activated."""
    fused = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    return fused | {"A_log": layer.A_log, "dt_bias": layer.dt_bias} | form


def _attend(
    delta_rule: Callable[..., Any],
    layer: Any,
    batch: Any,
    qkv: Sequence[Tensor],
    g: Tensor,
    beta: Tensor,
    out: Tensor,
    gate: dict[str, Any],
) -> Tensor:
    """Runs the delta rule, which also stores the checkpoints' states. Returns the rows of `out` it wrote."""
    tokens, snapshots, pool = batch.num_actual_tokens, _indices_of(batch).snapshots, layer.kv_cache[1][1:]
    (*_, value_dim, key_dim), out = pool.shape, out[:, :tokens]
    delta_rule(
        *(x.unflatten(-1, (-1, dim)) for x, dim in zip(qkv, (key_dim, key_dim, value_dim), strict=True)),
        g[:, :tokens],
        beta[:, :tokens],
        use_qk_l2norm_in_kernel=True,
        initial_state=pool,
        state_v_first=True,
        snapshot_states=pool if snapshots else None,
        out=out,
        **snapshots,
        **_sequences_of(batch),
        **gate,
    )
    return out


def _normalize(norm: Any, x: Tensor, gate: Tensor) -> None:
    gate = gate[None, : x.shape[1]]
    normalize_in_place(x, gate, norm.weight, norm.bias, norm.activation != "sigmoid", norm.eps, "auto")
