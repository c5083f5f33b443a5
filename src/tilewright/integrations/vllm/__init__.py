"""The vLLM plugin: with `TILEWRIGHT_VLLM=1`, the prefill of KDA and Gated DeltaNet runs on Tilewright.

It enters a layer at two depths. `core.py` replaces all that lies between the projections. `kernel.py`
replaces the delta rule alone, for batches with draft tokens. Decode and speculation stay vLLM's: they already
work in place on the cache, and where they can they fuse the convolution and the norm.
"""

import functools
import inspect
import logging
import re
from collections.abc import Callable
from typing import Any

from tilewright.integrations.plugins import Seam
from tilewright.integrations.vllm import qwen
from tilewright.integrations.vllm.layers import ENGINE_SEAMS, LAYERS, PLUGIN, QWEN_SEAMS, LayerSeams
from tilewright.integrations.vllm.served import serve
from tilewright.runtime.log import logger

_LOOKS_LIKE_KDA = re.compile(r"(Kimi\w*Delta|Kda|KDA)\w*Attention")


def register() -> None:
    """The entry point. vLLM calls it early in each of its processes, most of which build no model."""
    if not PLUGIN.is_on:
        return
    logger.parent = logging.getLogger("vllm")  # the only logger to which vLLM gives a level and a handler
    logger.setLevel(logger.level)  # drops the levels that logging cached under the old parent
    if PLUGIN.fits([Seam("vllm.model_executor.custom_op", "PluggableLayer")]):
        from vllm.model_executor.custom_op import PluggableLayer

        _watch_construction(PluggableLayer)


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
def _plug_into(layer_class: Any) -> None:
    seams = LAYERS[layer_class.__name__]
    if not _may_enter(layer_class, seams):
        return
    seams.kernel.seam.replace(seams.kernel.replacement)
    if seams.chooser is not None:
        choose = qwen.choose_backend if seams.per_head else _choose_backend
        seams.chooser.replace(functools.partial(choose, seams.chooser.resolve()))
    stock_init = layer_class.__init__

    @functools.wraps(stock_init)
    def initialize(layer: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(layer, *args, **kwargs)
        serve(layer, seams)

    layer_class.__init__ = initialize


def _may_enter(layer_class: type, seams: LayerSeams) -> bool:
    from vllm.platforms import current_platform

    kernel = seams.kernel.seam
    if not current_platform.is_cuda():  # there the layers call other functions
        PLUGIN.stand_down("the plugin is for NVIDIA GPUs")
    elif f"{kernel.name}(" not in inspect.getsource(layer_class):
        PLUGIN.stand_down(f"{layer_class.__name__} no longer calls {kernel.name}")
    else:
        arch = f"sm_{current_platform.get_device_capability().to_int()}"
        own = filter(None, (kernel, seams.chooser, seams.entry, seams.metadata))
        return PLUGIN.may_replace(arch, [*own, *ENGINE_SEAMS]) and (not seams.per_head or _may_enter_qwen())
    return False


def _may_enter_qwen() -> bool:
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    try:
        if (reason := qwen.why_not(config)) is None:
            return PLUGIN.fits(QWEN_SEAMS) and PLUGIN.may_run_gated_delta_net(*qwen.head_dims(config))
    except AttributeError as error:
        reason = str(error)
    PLUGIN.stand_down(reason)
    return False


def _choose_backend(stock_chooser: Callable[..., str], requested: str, *layer_facts: Any) -> str:
    """Left to itself, "auto" would pick FlashKDA for a bounded gate."""
    return "triton" if requested in ("auto", "triton") else stock_chooser(requested, *layer_facts)
