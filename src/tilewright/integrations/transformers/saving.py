"""Records a model's quantised layers in its config, and has `quantizer.py` registered to read that.

Nothing here imports transformers.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import nn

from tilewright.gemm.module import QuantizedLinear
from tilewright.runtime.log import logger

METHOD, CONFIG_VERSION = "tilewright", 1
"""The `quant_method` and the `version` of a `quantization_config`."""
REGISTRY = "transformers.quantizers.auto"


def record_layers(model: Any) -> None:
    """Does nothing unless it is a transformers model."""
    if hasattr(model, "save_pretrained") and hasattr(model, "base_model_prefix"):
        layers: dict[str, list[str]] = {}
        for name, layer in named_layers(model).items():
            if isinstance(layer, QuantizedLinear):
                layers.setdefault(layer.format, []).append(name)
        model.config.quantization_config = {
            "quant_method": METHOD,
            "version": CONFIG_VERSION,
            "layers": layers,
        }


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
