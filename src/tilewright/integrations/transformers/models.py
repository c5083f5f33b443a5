"""The KDA and Gated DeltaNet layers that Tilewright knows, and how they differ."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from tilewright.integrations.hosts import stock_class
from tilewright.integrations.transformers import projections

STOCK_KERNELS = (
    {"chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"},
    {"torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"},
)
"""The functions that the `forward` of any KDA layer calls, and those of any Gated DeltaNet layer."""

HeadShapes = tuple[tuple[int, int], tuple[int, int]]
"""The heads and channels of q and k, and those of v."""


@dataclass(frozen=True, kw_only=True)
class Model:
    project: Callable[[Any, Tensor], projections.Projected]
    members: set[str]
    """The layer's members that `project` uses."""
    gate_projections: tuple[str, ...]
    """The layer's children that make the output gate's input, in turn."""
    norm: str
    """The class of its gated norm."""
    norm_child: str = "o_norm"
    output_projection: str = "o_proj"
    head_shapes: Callable[[Any], HeadShapes] = lambda x: (
        (x.num_k_heads, x.head_k_dim),
        (x.num_v_heads, x.head_v_dim),
    )
    boundaries_mask: str | None = None
    """The function that makes the attention's mask from `cu_seq_lens_q`, if it ignores `position_ids`."""


KIMI_LINEAR = Model(
    project=projections.Kda(forget_gate="KimiLinearForgetGate"),
    members={"q_proj", "k_proj", "v_proj", "forget_gate", "b_proj"},
    gate_projections=("g_a_proj", "g_b_proj"),
    norm="KimiLinearRMSNormGated",
    head_shapes=lambda x: ((x.num_heads, x.head_dim), (x.num_heads, x.head_dim)),
)
QWEN3_5 = Model(
    project=projections.qwen3_5,
    members={"in_proj_qkv", "in_proj_a", "in_proj_b", "A_log", "dt_bias"},
    gate_projections=("in_proj_z",),
    norm="Qwen3_5RMSNormGated",
    norm_child="norm",
    output_projection="out_proj",
)
MODELS = {
    "KimiLinearDeltaAttention": KIMI_LINEAR,
    "Glm5NextTextLinearAttention": replace(
        KIMI_LINEAR,
        project=projections.Kda(
            forget_gate="Glm5NextTextForgetGate",
            lower_bound=lambda forget_gate: forget_gate.safe_gate_lower_bound,
        ),
        norm="Glm5NextTextRMSNormGated",
        boundaries_mask="create_compression_mask",
    ),
    "BailingHybridDeltaAttention": replace(
        KIMI_LINEAR,
        project=projections.Kda(
            forget_gate="BailingHybridForgetGate",
            decay_projections=("f_proj",),
            lower_bound=lambda forget_gate: forget_gate.lower_bound if forget_gate.safe_gate else None,
        ),
        gate_projections=("g_proj",),
        norm="BailingHybridRMSNormGated",
    ),
    "Qwen3_5GatedDeltaNet": QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": replace(QWEN3_5, norm="Qwen3_5MoeRMSNormGated"),
    "Qwen3NextGatedDeltaNet": replace(
        QWEN3_5,
        project=projections.qwen3_next,
        members={"in_proj_qkvz", "in_proj_ba", "A_log", "dt_bias"},
        gate_projections=(),
        norm="Qwen3NextRMSNormGated",
    ),
    "OlmoHybridGatedDeltaNet": Model(
        project=projections.olmo,
        members={"q_proj", "k_proj", "v_proj", "a_proj", "b_proj", "A_log", "dt_bias"},
        gate_projections=("g_proj",),
        norm="OlmoHybridRMSNormGated",
    ),
}
"""The models, by the class that defines their layer's `forward`."""


def names_in_forward(module: nn.Module) -> set[str]:
    code = getattr(inspect.unwrap(stock_class(module).forward), "__code__", None)
    return set(code.co_names if code else ())


def is_kda_layer(module: nn.Module) -> bool:
    """Whether it is a KDA layer, or one of Gated DeltaNet, which is KDA with a gate for each head."""
    return any(map(names_in_forward(module).issuperset, STOCK_KERNELS))


def model_name(layer: nn.Module) -> str:
    return stock_class(layer).forward.__qualname__.removesuffix(".forward")


def why_unexpected(layer: Any) -> str | None:
    """Says what makes a layer compute something other than Tilewright's `forward` would, if anything does."""
    if (model := MODELS.get(model_name(layer))) is None:
        return f"Tilewright knows only {', '.join(MODELS)}"
    own = [
        *layer.named_children(),
        *layer.named_parameters(recurse=False),
        *layer.named_buffers(recurse=False),
    ]
    used = {name for name, _ in own} & names_in_forward(layer) - {"conv1d"}
    expected = {*model.members, *model.gate_projections, model.norm_child, model.output_projection}
    if difference := used ^ expected:
        return f"its members differ from those expected in {', '.join(sorted(difference))}"
    if layer.activation not in ("silu", "swish"):
        return f"its convolution's activation is {layer.activation!r} rather than SiLU"
    return None
