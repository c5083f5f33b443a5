"""The quantiser through which `from_pretrained` restores `QuantizedLinear`s. Importing it registers it."""

from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright.gemm.module import QuantizedLinear, is_conv1d_of_transformers
from tilewright.gemm.state_dict import check_entries
from tilewright.integrations.hosts import replace_layers
from tilewright.integrations.transformers.saving import CONFIG_VERSION, METHOD, named_layers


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
        replace_layers(
            model,
            {
                stock[name]: _placeholder(stock[name], format)
                for format, names in self.quantization_config.layers.items()
                for name in names
                if name in stock  # or it belongs to another head
            },
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        is_offloaded = bool({"cpu", "disk"} & set(getattr(model, "hf_device_map", {}).values()))
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear):
                _check_loaded(name, layer, is_offloaded)
                _narrow_scales(layer)
        return model


def _placeholder(layer: Any, format: str) -> QuantizedLinear:
    """transformers casts what it loads to the placeholder's dtypes, so float scales start as float32."""
    inputs, outputs = layer.weight.shape if is_conv1d_of_transformers(layer) else layer.weight.shape[::-1]
    empty = QuantizedLinear(
        inputs, outputs, layer.bias is not None, "meta", layer.weight.dtype, format=format
    )
    if empty.weight_scales.is_floating_point():
        empty.weight_scales = empty.weight_scales.float()
    return empty


def _check_loaded(name: str, layer: QuantizedLinear, is_offloaded: bool) -> None:
    """transformers leaves a missing buffer uninitialised, and 5.17 checks no shapes in a quantised model."""
    entries = dict(layer.named_buffers(name))
    for key, buffer in entries.items():
        # Offloading moves the buffers, and the mark of having been loaded does not go with them.
        if not getattr(buffer, "_is_hf_initialized", is_offloaded):
            raise ValueError(f"the checkpoint has no {key}")
    check_entries(entries, f"{name}.", layer.format)
    sizes, stored = [layer.out_features, layer.in_features], list(layer.weight.shape)
    if stored != sizes:
        raise ValueError(f"{name} has the sizes {sizes}, but its stored weight has {stored}")


def _narrow_scales(layer: QuantizedLinear) -> None:
    """Gives float32 scales the layer's own dtype, if that holds them exactly."""
    scales, dtype = layer.weight_scales, layer.weight.dtype
    may_narrow = scales.dtype == torch.float32 and dtype.itemsize == 2 and not scales.is_meta
    if may_narrow and torch.equal(scales.to(dtype).float(), scales):
        layer.weight_scales = scales.to(dtype)
