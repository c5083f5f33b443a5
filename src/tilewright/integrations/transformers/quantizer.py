"""The quantiser through which `from_pretrained` restores quantised layers. Importing it registers it."""

import re
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.gemm.module import QuantizedLinear
from tilewright.gemm.state_dict import check_entries
from tilewright.integrations.hosts import replace_layers
from tilewright.integrations.transformers.experts import is_experts
from tilewright.integrations.transformers.quantized_experts import QuantizedExperts
from tilewright.integrations.transformers.saving import CONFIG_VERSION, METHOD, named_layers, parse_format_key


@register_quantization_config(METHOD)
class TilewrightConfig(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, layers: dict[str, list[str]], version: int, quant_method: Any = METHOD) -> None:
        if version != CONFIG_VERSION:
            raise ValueError(
                f"quantization_config has version {version}, but this Tilewright reads {CONFIG_VERSION}"
            )
        self.quant_method, self.version, self.layers = quant_method, version, layers


@register_quantizer(METHOD)
class TilewrightQuantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # which only means that it loads models that are quantised already
    is_trainable = is_compileable = True
    quantization_config: Any

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        stock = named_layers(model)
        placeholders = {
            stock[name]: _placeholder(stock[name], *parse_format_key(key))
            for key, names in self.quantization_config.layers.items()
            for name in names
            if name in stock  # or it belongs to another head
        }
        self._expected = {
            name: (next(x.parameters()).dtype, {key: y.shape for key, y in placeholders[x].named_buffers()})
            for name, x in model.named_modules()
            if x in placeholders
        }
        replace_layers(model, placeholders)
        plan = model._get_dtype_plan(model.config.dtype)
        self._dtypes = {
            name: next(
                (dtype for part, dtype in plan.items() if re.search(part.replace("*", ".*"), name)), x.dtype
            )
            for name, x in model.named_parameters()
        }

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        is_offloaded = bool({"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()))
        for name, (dtype, shapes) in self._expected.items():
            _check_loaded(name, model.get_submodule(name), shapes, is_offloaded)
            _narrow_scales(model.get_submodule(name), dtype)
        for name, parameter in model.named_parameters():  # transformers casts none that it has renamed
            parameter.data = parameter.data.to(self._dtypes.get(name, parameter.dtype))
        return model


def _placeholder(stock: Any, format: str, group_size: int | None) -> nn.Module:
    """transformers casts what it loads to the placeholder's dtypes, so float scales start as float32."""
    if is_experts(stock):
        empty: nn.Module = QuantizedExperts(stock, format, group_size)
    else:
        empty = QuantizedLinear.from_linear(stock, format, group_size=group_size)
    for key, buffer in list(empty.named_buffers()):
        if buffer.is_floating_point():
            setattr(empty, key, buffer.float())
    return empty


def _check_loaded(name: str, layer: Any, shapes: dict[str, torch.Size], is_offloaded: bool) -> None:
    """transformers leaves a missing buffer uninitialised, and 5.17 checks no shapes in a quantised model."""
    entries = dict(layer.named_buffers(name))
    for key, buffer in entries.items():
        # Offloading moves the buffers, and the mark of having been loaded does not go with them.
        if not getattr(buffer, "_is_hf_initialized", is_offloaded):
            raise ValueError(f"the checkpoint has no {key}")
    if isinstance(layer, QuantizedLinear):
        check_entries(entries, f"{name}.", layer.format)
    else:
        layer.check_entries(entries, f"{name}.")
    for key, buffer in layer.named_buffers():
        if buffer.shape != shapes[key]:
            sizes, stored = list(shapes[key]), list(buffer.shape)
            raise ValueError(f"{name}.{key} has the sizes {sizes}, but the checkpoint's has {stored}")


def _narrow_scales(layer: nn.Module, dtype: torch.dtype) -> None:
    """Gives float32 scales the layer's own dtype, if that holds them exactly."""
    for key, scales in list(layer.named_buffers()):
        may_narrow = scales.dtype == torch.float32 and dtype.itemsize == 2 and not scales.is_meta
        if may_narrow and torch.equal(scales.to(dtype).float(), scales):
            setattr(layer, key, scales.to(dtype))
