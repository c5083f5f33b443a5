"""`tw.quantize_model`: replaces a model's linear layers and experts with quantised ones."""

import collections
from typing import Any, TypeVar

from torch import nn

from tilewright.gemm.module import QuantizedLinear, is_conv1d_of_transformers
from tilewright.integrations.hosts import replace_layers
from tilewright.integrations.transformers.experts import find_gating, is_experts, weights_of
from tilewright.integrations.transformers.quantized_experts import QuantizedExperts
from tilewright.integrations.transformers.saving import METHOD, QUANTIZED, record_layers
from tilewright.quant.formats import Format, find_format
from tilewright.runtime.compat import is_unhooked
from tilewright.runtime.log import logger

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, format: str, *, group_size: int | None = None) -> Model:
    """Quantises a model's `nn.Linear`s, GPT-2's `Conv1D`s and transformers' experts in place, and returns it.

    It leaves the output head alone. It also leaves, with a warning, a layer whose weight is shared, whose
    size the format cannot take, or that has hooks or a class of its own. A transformers model records
    its quantised layers in its config, so that `save_pretrained` and `from_pretrained` restore them.

    Raises:
        ValueError: No layer can be quantised, or another library has quantised the model. It is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layout = find_format(format, group_size)
    has_ours = any(isinstance(x, QUANTIZED) for x in model.modules())
    is_loaded_by_us = any(isinstance(x, QuantizedExperts) for x in model.modules())  # as by `load_gpt_oss`
    other = getattr(getattr(model, "config", None), "quantization_config", None)
    if other is not None and (method := dict(other).get("quant_method")) != METHOD and not is_loaded_by_us:
        raise ValueError(f"{type(model).__name__} is already quantised, by {method}")

    chosen, left = _choose_layers(model, layout)
    summary = "; ".join(f"{len(names)} {reason}, such as {names[0]}" for reason, names in left.items())
    if not chosen and not has_ours:
        raise ValueError(f"{type(model).__name__} has no layer that can become {format}. {summary}".strip())
    replace_layers(model, {layer: _quantize_layer(layer, format, group_size) for layer in chosen})
    record_layers(model)
    logger.info("%s: %d layers are now %s", type(model).__name__, len(chosen), format)
    if left:
        logger.warning("Some linear layers were not quantised: %s", summary)
    return model


def _quantize_layer(layer: nn.Module, format: str, group_size: int | None) -> nn.Module:
    if is_experts(layer):
        return QuantizedExperts(layer, format, group_size)
    return QuantizedLinear.from_linear(layer, format, group_size=group_size)


def _choose_layers(model: Any, format: Format) -> tuple[list[nn.Module], dict[str, list[str]]]:
    """The layers to quantise, and the names of the other linear layers, by the reason."""
    heads = [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    if getattr(model, "base_model", model) is not model and hasattr(model, "base_model_prefix"):
        heads += model.children()  # such as a classifier
    owners = collections.Counter(x for layer in model.modules() for x in layer.parameters(recurse=False))
    chosen, left = [], collections.defaultdict(list)
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.Linear) or is_conv1d_of_transformers(layer)
        if layer is model or layer in heads or not (is_linear or is_experts(layer)):
            continue
        if reason := _why_left(layer, format, owners):
            left[reason].append(name)
        else:
            chosen.append(layer)
    return chosen, left


def _why_left(layer: Any, format: Format, owners: collections.Counter[Any]) -> str | None:
    if not is_unhooked(layer):
        return "with hooks"
    if is_experts(layer):
        try:
            find_gating(layer)
        except TypeError as reason:
            return f"of experts that tw.moe cannot run ({reason})"
        weights = weights_of(layer)
    elif type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":
        weights = [layer.weight if type(layer) is nn.Linear else layer.weight.T]
    else:
        return "of a class of their own"
    if any(owners[x] > 1 for x in layer.parameters() if x.ndim > 1):
        return "whose weight is shared"
    if not all(format.allows(weight.shape[-1]) for weight in weights):
        return f"whose inputs are no multiple of {format.group}"
    return None
