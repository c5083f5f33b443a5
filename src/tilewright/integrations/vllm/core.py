"""The core of a layer's prefill: the convolution, the delta rule and the gated norm, on vLLM's pools.

Each function takes the layer, vLLM's metadata for a batch with no speculative tokens, and the arguments of
the method that it replaces. Those can have more rows than the batch has tokens.
"""

from collections.abc import Callable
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
    out = _attend(
        chunk_kda, layer, batch, mixed_qkv, g1, beta, core_attn_out, lower_bound=layer.gate_lower_bound
    )
    _normalize(layer.o_norm, out, g2)


def glm_core(
    layer: Any,
    batch: Any,
    qkv_proj_states: Tensor,
    g1: Tensor,
    beta: Tensor,
    core_attn_out: Tensor,
    g2: Tensor,
) -> None:
    bound = layer.kda_lower_bound if layer.kda_safe_gate else None
    out = _attend(chunk_kda, layer, batch, qkv_proj_states, g1, beta, core_attn_out, lower_bound=bound)
    if layer._norm_in_forward:  # otherwise the caller applies it
        _normalize(layer.o_norm, out, g2)


def qwen_core(layer: Any, batch: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    """The caller applies the norm, which it may fuse with the quantisation that follows."""
    doubled = {1.0: False, 2.0: True}[layer.beta_scale]
    tensors = mixed_qkv, a[None], b[None], core_attn_out[None]
    _attend(chunk_gated_delta_rule, layer, batch, *tensors, layer.activation, allow_neg_eigval=doubled)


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


def _attend(
    delta_rule: Callable[..., Any],
    layer: Any,
    batch: Any,
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    out: Tensor,
    activation: str | None = "silu",
    **options: Any,
) -> Tensor:
    """Convolves `qkv`, [T, channels], and runs the delta rule. Returns the rows of `out` that it wrote."""
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    tokens, indices, weight = batch.num_actual_tokens, _indices_of(batch), layer.conv1d.weight
    qkv, g, beta, out = qkv[None, :tokens], g[:, :tokens], beta[:, :tokens], out[:, :tokens]
    windows, states = layer.kv_cache[:2]
    windows = windows if is_conv_state_dim_first() else windows.mT
    sequences = {
        "cu_seqlens": batch.non_spec_query_start_loc,
        "state_indices": indices.slots,
        "has_initial_state": batch.has_initial_state,
    }
    earlier = windows[1:, :, : weight.shape[-1] - 1]  # any further columns are for draft tokens
    mixed, _ = causal_conv1d(
        qkv, weight, layer.conv1d.bias, initial_state=earlier, activation=activation, **sequences
    )

    _, heads, value_dim, key_dim = states.shape
    key_channels = (mixed.shape[-1] - heads * value_dim) // 2
    q, k, v = mixed.split([key_channels, key_channels, heads * value_dim], dim=-1)
    pool = states[1:]
    delta_rule(
        q.unflatten(-1, (-1, key_dim)),
        k.unflatten(-1, (-1, key_dim)),
        v.unflatten(-1, (heads, value_dim)),
        g,
        beta,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        initial_state=pool,
        state_v_first=True,
        snapshot_states=pool if indices.snapshots else None,
        out=out,
        **indices.snapshots,
        **sequences,
        **options,
    )
    if batch.checkpoint is not None:  # its state is in its block already, and this adds its last inputs
        layer._checkpoint_exporter.export(
            batch.checkpoint, raw_qkv=qkv[0], conv_state=windows, cu_seqlens=batch.non_spec_query_start_loc
        )
    return out


def _normalize(norm: Any, x: Tensor, gate: Tensor) -> None:
    gate = gate[None, : x.shape[1]]
    normalize_in_place(x, gate, norm.weight, norm.bias, norm.activation != "sigmoid", norm.eps, "auto")
