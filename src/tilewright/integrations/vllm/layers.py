"""The table of vLLM's layer classes, and the seams through which the plugin enters each."""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.integrations.plugins import Plugin, Seam
from tilewright.integrations.vllm import core, kernel

PLUGIN = Plugin(host="vllm", tested="0.35.0")


class KernelSeam(NamedTuple):
    seam: Seam
    """Where a layer class looks up its "triton" prefill function."""
    replacement: Callable[..., kernel.Results]


class LayerSeams(NamedTuple):
    entry: Seam
    """The method that runs all that lies between the layer's projections, outside any piecewise graph."""
    metadata: Seam
    """The class that describes a batch to it."""
    kernel: KernelSeam
    core: Callable[..., None] | None
    """What replaces the `entry` in a prefill."""
    chooser: Seam | None = None
    """The function that picks the layer's backend, if it has several."""
    per_head: bool = False
    """Whether it is Gated DeltaNet, for which `qwen.py` has the particulars."""


_MAMBA = "vllm.model_executor.layers.mamba"
ENGINE_SEAMS = [
    Seam("vllm.compilation.breakable_cudagraph", "eager_break_during_capture", "fn"),
    Seam("vllm.config", "get_current_vllm_config"),
    Seam("vllm.forward_context", "get_forward_context", ""),
    Seam(f"{_MAMBA}.abstract", "MambaBase.get_cache_checkpoint_alignment", "self"),
]
"""What the plugin relies on in every layer. Its warm-up exercises the rest of what a core uses."""

_KIMI_K3, _GLM = "vllm.models.kimi_k3.nvidia", "vllm.models.glm5next.common.kda"
_BAILING, _QWEN = "vllm.model_executor.models.bailing_moe_v3", f"{_MAMBA}.gdn.qwen_gdn_linear_attn"
_METADATA = Seam("vllm.v1.attention.backends.gdn_attn", "GDNAttentionMetadata")
_OPTIONS = "scale initial_state output_final_state"
_CHECKPOINTS = "checkpoint_state checkpoint_offsets"
_KIMI_ENTRY = "self mixed_qkv g1 g2 beta core_attn_out"
_KIMI_KERNEL = KernelSeam(
    seam=Seam(
        f"{_KIMI_K3}.ops.third_party.kda",
        "chunk_kda_with_fused_gate",
        f"q k v raw_g raw_beta A_log g_bias {_OPTIONS} lower_bound use_qk_l2norm_in_kernel cu_seqlens out "
        f"{_CHECKPOINTS}",
    ),
    replacement=kernel.kimi_prefill,
)
LAYERS = {
    "KimiGatedDeltaNetAttention": LayerSeams(  # Kimi-Linear and AliceAI
        entry=Seam(f"{_MAMBA}.gdn.kimi_gdn_linear_attn", "KimiGatedDeltaNetAttention._forward", _KIMI_ENTRY),
        metadata=_METADATA,
        core=core.kimi_core,
        kernel=_KIMI_KERNEL,
    ),
    "KimiK3DeltaAttention": LayerSeams(
        entry=Seam(f"{_KIMI_K3}.kda", "KimiK3DeltaAttention._forward", _KIMI_ENTRY),
        metadata=Seam(f"{_KIMI_K3}.kda_metadata", "KimiK3KDAMetadata"),
        core=core.kimi_core,
        kernel=_KIMI_KERNEL,
        chooser=Seam(
            f"{_KIMI_K3}.kda",
            "resolve_kda_prefill_backend",
            "backend head_dim input_dtype recurrent_state_dtype lower_bound",
        ),
    ),
    "Glm5NextLinearAttention": LayerSeams(
        entry=Seam(_GLM, "Glm5NextLinearAttention._forward", "self qkv_proj_states g1 beta core_attn_out g2"),
        metadata=_METADATA,
        core=core.glm_core,
        kernel=KernelSeam(
            seam=Seam(
                _GLM,
                "chunk_kda_with_fused_gate",
                f"q k v raw_g beta A_log g_bias {_OPTIONS} use_qk_l2norm_in_kernel cu_seqlens safe_gate "
                f"lower_bound {_CHECKPOINTS}",
            ),
            replacement=kernel.glm_prefill,
        ),
        chooser=Seam(_GLM, "_resolve_kda_prefill_backend", "backend head_dim dtype lower_bound state_dtype"),
    ),
    "BailingMoeV3KimiDeltaAttention": LayerSeams(
        entry=Seam(
            _BAILING,
            "BailingMoeV3KimiDeltaAttention._forward",
            "self q_proj_states k_proj_states v_proj_states g1 beta core_attn_out",
        ),
        metadata=_METADATA,
        core=core.bailing_core,
        kernel=KernelSeam(
            seam=Seam(
                _BAILING,
                "chunk_kda",
                f"q k v g beta {_OPTIONS} use_qk_l2norm_in_kernel cu_seqlens {_CHECKPOINTS}",
            ),
            replacement=kernel.prefill,
        ),
    ),
    "QwenGatedDeltaNetAttention": LayerSeams(  # Qwen3-Next, Qwen3.5 and OLMo Hybrid
        entry=Seam(_QWEN, "QwenGatedDeltaNetAttention._forward_core", "self mixed_qkv b a core_attn_out"),
        metadata=_METADATA,
        core=core.qwen_core,
        kernel=KernelSeam(
            seam=Seam(
                _QWEN,
                "fla_chunk_gated_delta_rule",
                f"q k v g beta {_OPTIONS} cu_seqlens chunk_indices chunk_offsets use_qk_l2norm_in_kernel "
                f"core_attn_out {_CHECKPOINTS}",
            ),
            replacement=kernel.qwen_prefill,
        ),
        chooser=Seam(_QWEN, "_resolve_gdn_prefill_backend", "vllm_config"),
        per_head=True,
    ),
}
QWEN_SEAMS = [
    Seam(
        _QWEN,
        "QwenGatedDeltaNetAttention._forward_core_fused_norm_packed",
        "self mixed_qkvz ba core_attn_out",
    ),
    Seam(_QWEN, "QwenGatedDeltaNetAttention.split_ba", "self ba"),
]
"""What `qwen.py` relies on besides."""
