"""The vLLM plugin: with `TILEWRIGHT_VLLM=1`, the prefill of every KDA layer runs on `chunk_kda`.

vLLM's list of KDA backends is closed, so Tilewright takes the place of the one called "triton", which every
layer has. The layer still gathers the states, scatters them back and files the checkpoints. Decode stays
vLLM's: it already works in place on the cache, and where it can it fuses the convolution and the norm.
"""

import functools
import importlib
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.integrations.hosts import announce
from tilewright.integrations.plugins import Plugin, Seam
from tilewright.kda.api import chunk_kda
from tilewright.runtime.log import logger

PLUGIN = Plugin(host="vllm", tested="0.35.0")

Results = tuple[Tensor, Tensor | None]
"""The output, and the final states as [N, H, V, K] in float32."""


def register() -> None:
    """The entry point. vLLM calls it early in each of its processes, most of which build no model."""
    if not PLUGIN.is_on:
        return
    logger.parent = logging.getLogger("vllm")  # the only logger to which vLLM gives a level and a handler
    logger.setLevel(logger.level)  # drops the levels that logging cached under the old parent
    if PLUGIN.fits([Seam("vllm.model_executor.custom_op", "PluggableLayer")]):
        from vllm.model_executor.custom_op import PluggableLayer

        _watch_construction(PluggableLayer)


def prefill(
    *, checkpoint_state: Tensor | None = None, checkpoint_offsets: Tensor | None = None, **arguments: Any
) -> Results:
    """`chunk_kda` with vLLM's state layout and its prefix-cache checkpoints."""
    announce("vLLM's KDA prefill runs on Tilewright")
    if checkpoint_offsets is not None:
        # vLLM's "no checkpoint" is 0, which here would ask for a copy of the initial state.
        checkpoint_offsets = checkpoint_offsets.masked_fill(checkpoint_offsets == 0, -1)
    out, final_state = chunk_kda(
        **arguments, state_v_first=True, snapshot_offsets=checkpoint_offsets, snapshot_states=checkpoint_state
    )
    return out, final_state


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


class LayerSeams(NamedTuple):
    """How Tilewright enters one of vLLM's layer classes."""

    prefill: Seam
    """Where the class looks up its "triton" prefill function."""
    replacement: Callable[..., Results]
    chooser: Seam | None = None
    """The function that picks the layer's backend, if it has several."""


_OPTIONS = "scale initial_state output_final_state"
_CHECKPOINTS = "checkpoint_state checkpoint_offsets"
_KIMI = LayerSeams(
    prefill=Seam(
        "vllm.models.kimi_k3.nvidia.ops.third_party.kda",
        "chunk_kda_with_fused_gate",
        f"q k v raw_g raw_beta A_log g_bias {_OPTIONS} lower_bound use_qk_l2norm_in_kernel cu_seqlens out "
        f"{_CHECKPOINTS}",
    ),
    replacement=kimi_prefill,
)
LAYERS = {
    "KimiGatedDeltaNetAttention": _KIMI,  # Kimi-Linear and AliceAI
    "KimiK3DeltaAttention": _KIMI._replace(
        chooser=Seam(
            "vllm.models.kimi_k3.nvidia.kda",
            "resolve_kda_prefill_backend",
            "backend head_dim input_dtype recurrent_state_dtype lower_bound",
        )
    ),
    "Glm5NextLinearAttention": LayerSeams(
        prefill=Seam(
            "vllm.models.glm5next.common.kda",
            "chunk_kda_with_fused_gate",
            f"q k v raw_g beta A_log g_bias {_OPTIONS} use_qk_l2norm_in_kernel cu_seqlens safe_gate "
            f"lower_bound {_CHECKPOINTS}",
        ),
        replacement=glm_prefill,
        chooser=Seam(
            "vllm.models.glm5next.common.kda",
            "_resolve_kda_prefill_backend",
            "backend head_dim dtype lower_bound state_dtype",
        ),
    ),
    "BailingMoeV3KimiDeltaAttention": LayerSeams(
        prefill=Seam(
            "vllm.model_executor.models.bailing_moe_v3",
            "chunk_kda",
            f"q k v g beta {_OPTIONS} use_qk_l2norm_in_kernel cu_seqlens {_CHECKPOINTS}",
        ),
        replacement=prefill,
    ),
}
_LOOKS_LIKE_KDA = re.compile(r"(Kimi\w*Delta|Kda|KDA)\w*Attention")
_replaced: set[Seam] = set()
"""The seams that hold Tilewright's functions by now. Two layer classes can share one."""


@functools.cache
def _watch_construction(layer_base: Any) -> None:
    """Plugs into a layer class just before its first instance is built.

    `register_oot` would need subclasses, and so an import of every KDA model in every process: that takes
    seconds, and may initialise CUDA before vLLM forks its workers.
    """
    stock_new = layer_base.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        known = [layer for layer in cls.__mro__ if layer.__name__ in LAYERS]
        for layer in known:
            _plug_into(layer)
        if not known and _LOOKS_LIKE_KDA.search(cls.__name__):
            PLUGIN.stand_down(f"Tilewright does not know the layer {cls.__name__}")
        return stock_new(cls, *args, **kwargs)

    layer_base.__new__ = staticmethod(new)


@functools.cache
def _plug_into(layer_class: type) -> None:
    from vllm.platforms import current_platform

    layer = LAYERS[layer_class.__name__]
    seams = [seam for seam in (layer.prefill, layer.chooser) if seam and seam not in _replaced]
    if not current_platform.is_cuda():  # there the layers call other functions
        PLUGIN.stand_down("the plugin is for NVIDIA GPUs")
    elif f"{layer.prefill.name}(" not in inspect.getsource(layer_class):
        PLUGIN.stand_down(f"{layer_class.__name__} no longer calls {layer.prefill.name}")
    elif PLUGIN.may_replace(f"sm_{current_platform.get_device_capability().to_int()}", seams):
        _replace(layer.prefill, layer.replacement)
        if layer.chooser is not None:
            _replace(layer.chooser, functools.partial(_choose_backend, layer.chooser.resolve()))


def _replace(seam: Seam, replacement: Callable[..., Any]) -> None:
    setattr(importlib.import_module(seam.module), seam.name, replacement)
    _replaced.add(seam)


def _choose_backend(stock_chooser: Callable[..., str], requested: str, *layer_facts: Any) -> str:
    """Left to itself, "auto" would pick FlashKDA for a bounded gate."""
    if requested in ("auto", "triton"):
        return "triton"
    announce(f"vLLM's KDA prefill does not run on Tilewright, since --kda-prefill-backend is {requested}")
    return stock_chooser(requested, *layer_facts)
