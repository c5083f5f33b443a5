"""What is particular to vLLM's Gated DeltaNet layer: when it is left alone, and how it is profiled."""

from typing import Any

from torch import Tensor


def why_not(config: Any) -> str | None:
    if config.cache_config.use_replayssm:
        return "with --use-replayssm, a decode's state is not all in the pool"
    if "PrefixLM" in str(config.scheduler_config.scheduler_cls):
        return "this model's prefix cache needs FlashInfer"
    return None


def head_dims(config: Any) -> tuple[int, int]:
    model = config.model_config.hf_text_config
    return model.linear_key_head_dim, model.linear_value_head_dim


def choose_backend(stock_chooser: Any, vllm_config: Any) -> tuple[str, str]:
    """Returns the requested backend and the active one. Left to itself, "auto" would pick FlashInfer."""
    requested, active = stock_chooser(vllm_config)
    return requested, "triton" if requested == "auto" else active


def profile_the_core(layer: Any) -> None:
    """With speculation the layer has an outer method, which in a profiling run would not reach the core."""
    from vllm.forward_context import get_forward_context

    stock = layer._forward_core_fused_norm_packed

    def forward(mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        if get_forward_context().attn_metadata is None:
            layer._forward_core(mixed_qkvz[:, : len(layer.conv1d.weight)], *layer.split_ba(ba), core_attn_out)
        stock(mixed_qkvz=mixed_qkvz, ba=ba, core_attn_out=core_attn_out)

    layer._forward_core_fused_norm_packed = forward
