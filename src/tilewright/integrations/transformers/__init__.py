"""Runs the KDA or Gated DeltaNet layers of one transformers model on Tilewright."""

import warnings
from typing import Any

from torch import Tensor, nn

from tilewright.integrations.hosts import replace_forward, stock_class
from tilewright.integrations.transformers import layer as kda_layer
from tilewright.integrations.transformers.models import (
    MODELS,
    is_kda_layer,
    model_name,
    names_in_forward,
    why_unexpected,
)
from tilewright.integrations.transformers.packing import DocumentFinder
from tilewright.integrations.transformers.saving import load_gpt_oss
from tilewright.runtime.compat import forward_pre_hooks

__all__ = ["accelerate_kda", "is_kda_layer", "load_gpt_oss"]


def accelerate_kda(model: nn.Module) -> int:
    """Returns the number of layers that now run on Tilewright."""
    count = sum(_adopt(module) for module in model.modules() if is_kda_layer(module))
    for module in model.modules():
        stack, hooks = getattr(module, "layers", None), forward_pre_hooks(module)
        is_decoder = isinstance(stack, nn.ModuleList) and any(map(is_kda_layer, stack.modules()))
        if is_decoder and not any(isinstance(x, DocumentFinder) or x is _refuse_leaks for x in hooks):
            module.register_forward_pre_hook(_finder_for(module), with_kwargs=True)
    return count


def _adopt(layer: nn.Module) -> bool:
    if reason := why_unexpected(layer):
        warnings.warn(f"{type(layer).__name__} keeps its stock forward, since {reason}", stacklevel=4)
        return False
    vars(layer)["_tilewright_model"] = model_name(layer)  # FSDP renames classes
    replace_forward(layer, kda_layer.forward)
    return True


def _finder_for(decoder: nn.Module) -> DocumentFinder:
    layers = [module for module in decoder.modules() if is_kda_layer(module)]
    if any(map(why_unexpected, layers)):
        return DocumentFinder(obstacle="one of its linear attention layers keeps its stock forward")
    maker = MODELS[model_name(layers[0])].boundaries_mask
    if maker and maker not in names_in_forward(decoder):
        return DocumentFinder(obstacle="in this release of transformers, its attention makes its own mask")
    return DocumentFinder(reads_boundaries=bool(maker))


# Models that release 0.1.0 pickled name these two functions.


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    adopted = "_tilewright_model" in vars(layer) or _adopt(layer)
    return (kda_layer.forward if adopted else stock_class(layer).forward)(layer, *args, **kwargs)


def _refuse_leaks(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _finder_for(decoder)(decoder, args, kwargs)
