"""`tw.quantize_model`: replaces a model's linear layers with `QuantizedLinear`s."""

import collections
from typing import Any, TypeVar

from torch import nn

from tilewright.gemm.module import QuantizedLinear, is_conv1d_of_transformers
from tilewright.integrations.hosts import replace_layers
from tilewright.integrations.transformers.saving import METHOD, record_layers
from tilewright.quant.formats import find_format
from tilewright.runtime.compat import forward_pre_hooks, has_other_hooks
from tilewright.runtime.log import logger

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, format: str) -> Model:
    """Quantises the weights of a model's `nn.Linear` and GPT-2 `Conv1D` layers, in place, and returns it.

    It leaves the output head alone. It also leaves, with a warning, a layer whose weight is shared, whose
    size the format cannot take, or that has hooks or a class of its own. A transformers model records
    its quantised layers in its config, so that `save_pretrained` and `from_pretrained` restore them.

    Raises:
        ValueError: No layer can be quantised, or another library has quantised the model. It is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    find_format(format)
    other = getattr(getattr(model, "config", None), "quantization_config", None)
    if other is not None and (method := dict(other).get("quant_method")) != METHOD:
        raise ValueError(f"{type(model).__name__} is already quantised, by {method}")

    chosen, left = _choose_layers(model, format)
    summary = "; ".join(f"{len(names)} {reason}, such as {names[0]}" for reason, names in left.items())
    if not chosen and not any(isinstance(x, QuantizedLinear) for x in model.modules()):
        raise ValueError(f"{type(model).__name__} has no layer that can become {format}. {summary}".strip())
    replace_layers(model, {layer: QuantizedLinear.from_linear(layer, format) for layer in chosen})
    record_layers(model)
    logger.info("%s: %d layers are now %s", type(model).__name__, len(chosen), format)
    if left:
        logger.warning("Some linear layers were not quantised: %s", summary)
    return model


def _choose_layers(model: Any, format: str) -> tuple[list[nn.Module], dict[str, list[str]]]:
    """The layers to quantise, and the names of the other linear layers, by the reason."""
    heads = [model.get_output_embeddings()] if hasattr(model, "get_output_embeddings") else []
    if getattr(model, "base_model", model) is not model and hasattr(model, "base_model_prefix"):
        heads += model.children()  # such as a classifier
    owners = collections.Counter(x for layer in model.modules() for x in layer.parameters(recurse=False))
    chosen, left = [], collections.defaultdict(list)
    for name, layer in model.named_modules():
        transposed = is_conv1d_of_transformers(layer)
        if layer is model or layer in heads or not (transposed or isinstance(layer, nn.Linear)):
            continue
        if type(layer).__name__ != "Conv1D" and type(layer) is not nn.Linear:
            left["of a class of their own"].append(name)
        elif has_other_hooks(layer) or forward_pre_hooks(layer) or "forward" in vars(layer):
            left["with hooks"].append(name)
        elif owners[layer.weight] > 1:
            left["whose weight is shared"].append(name)
        elif not find_format(format).allows(layer.weight.shape[0 if transposed else 1]):
            left[f"whose inputs are no multiple of {find_format(format).group}"].append(name)
        else:
            chosen.append(layer)
    return chosen, left
