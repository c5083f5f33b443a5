"""Records a model's quantised layers in its config, and has `quantizer.py` registered to read that.

Importing this does not import transformers.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import nn

from tilewright.gemm.module import QuantizedLinear
from tilewright.integrations.transformers.quantized_experts import QuantizedExperts
from tilewright.quant.formats import find_format
from tilewright.runtime.log import logger

METHOD, CONFIG_VERSION = "tilewright", 1
"""The `quant_method` and the `version` of a `quantization_config`."""
REGISTRY = "transformers.quantizers.auto"
HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"}
QUANTIZED = (QuantizedLinear, QuantizedExperts)


def record_layers(model: Any) -> None:
    """Does nothing unless it is a transformers model."""
    if hasattr(model, "save_pretrained") and hasattr(model, "base_model_prefix"):
        layers: dict[str, list[str]] = {}
        for name, layer in named_layers(model).items():
            if isinstance(layer, QUANTIZED):
                layers.setdefault(_format_key(layer), []).append(name)
        model.config.quantization_config = _config_for(layers)
        model.config._is_quantized = True  # or some models, such as Jamba, multiply by a weight themselves


def _config_for(layers: dict[str, list[str]]) -> dict[str, Any]:
    return {"quant_method": METHOD, "version": CONFIG_VERSION, "layers": layers}


def _format_key(layer: QuantizedLinear | QuantizedExperts) -> str:
    """The format, with its group size if that is not the default: "int4:32"."""
    size = (layer.weight if isinstance(layer, QuantizedLinear) else layer.down_proj).group_size
    return layer.format if size == find_format(layer.format).group else f"{layer.format}:{size}"


def parse_format_key(key: str) -> tuple[str, int | None]:
    format, _, size = key.partition(":")
    return format, int(size) if size else None


def load_gpt_oss(name_or_path: Any, **options: Any) -> Any:
    """Loads a gpt-oss checkpoint as a causal language model whose experts stay in MXFP4, on `tw.moe`.

    `options` go to `from_pretrained`. `save_pretrained` writes the checkpoint's own format again.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name_or_path, **{x: options[x] for x in options.keys() & HUB_OPTIONS})
    stored = getattr(config, "quantization_config", None) or {}
    if (kind := (config.model_type, stored.get("quant_method"))) != ("gpt_oss", "mxfp4"):
        raise ValueError(f"the model_type must be gpt_oss and the quant_method mxfp4, got {kind}")
    experts = [f"layers.{n}.mlp.experts" for n in range(config.num_hidden_layers)]
    config.quantization_config = _config_for({"mxfp4": experts})
    model = AutoModelForCausalLM.from_pretrained(name_or_path, config=config, **options)
    model.config.quantization_config = stored
    return model


def named_layers(model: Any) -> dict[str, nn.Module]:
    """The modules, by names that are the same whichever head the model is loaded with."""
    prefix = f"{model.base_model_prefix}." * (model.base_model is not model)
    return {name.removeprefix(prefix): x for name, x in model.named_modules(remove_duplicate=False)}


def register_with_transformers() -> None:
    """Registers the quantiser now if transformers has loaded its registry, and otherwise when it does."""
    if REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


class _RegistryWatcher:
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register
        return spec


def _register() -> None:
    try:
        importlib.import_module("tilewright.integrations.transformers.quantizer")
    except Exception as error:  # it runs inside an import of the user's, which must not fail for it
        logger.warning("This transformers cannot load models that Tilewright has quantised: %r", error)
