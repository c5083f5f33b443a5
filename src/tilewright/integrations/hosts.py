"""What the adapters share: replacing a module's `forward`, and saying which kernel ran."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from tilewright.runtime.log import announce

__all__ = ["announce", "replace_forward", "stock_class"]


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Replaces the `forward` of this module alone, by giving it a subclass of its class.

    A method stored on the module itself would keep it alive in a reference cycle, and a `DataParallel`
    replica would call the original module through it.
    """
    module.__class__ = _subclass(stock_class(module), forward, "forward")
    if hasattr(module, "_hf_hook"):  # with a `device_map`, a hook owns `forward` and calls `_old_forward`
        vars(module)["_old_forward"] = functools.partial(forward, module)
    else:
        vars(module).pop("forward", None)


def replace_method(module: nn.Module, name: str, method: Callable[..., Any]) -> None:
    """Does the same for a method that no hook wraps."""
    module.__class__ = _subclass(stock_class(module), method, name)


def stock_class(module: nn.Module) -> Any:
    """The module's class before any `replace_forward`."""
    return getattr(type(module), "_tilewright_stock_class", type(module))


@functools.cache
def _subclass(stock: type, method: Callable[..., Any], name: str) -> Any:
    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _restore, (stock, method, name), module.__getstate__()

    members = {name: method, "__reduce_ex__": reduce, "_tilewright_stock_class": stock}
    return type(stock.__name__, (stock,), members | {"__module__": stock.__module__})  # hosts go by the name


def _restore(stock: type, method: Callable[..., Any], name: str = "forward") -> nn.Module:
    """Makes the empty module that `pickle` and `copy` then fill. Saved models name this function."""
    return object.__new__(_subclass(stock, method, name))


def replace_layers(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """A layer that the model holds in several places is replaced in all."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in replacements:
            model.set_submodule(name, replacements[layer])
