"""Keeps a network's prepared layers for as long as nobody changes its modules."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tilewright.integrations.vocoders.models import layers_of
from tilewright.runtime.compat import dicts_of
from tilewright.vocoder.fusion import prepare


class PreparedNetwork:
    """It holds the network's parts but not the network, whose end it would otherwise put off."""

    def __init__(self, network: nn.Module) -> None:
        self.run = prepare(layers_of(network))
        _, *self._parts = network.modules()
        self._types = [*map(type, self._parts)]
        self._dicts = [x for module in network.modules() for x in dicts_of(module)]
        self._copies = [*map(dict, self._dicts)]

    def is_current(self) -> bool:
        """Comparing dicts is quick, since it passes over values that are the same object."""
        try:
            return self._dicts == self._copies and self._types == [*map(type, self._parts)]
        except (RuntimeError, ValueError):  # a tensor or an array, which compares to no bool, was replaced
            return False


_prepared: weakref.WeakKeyDictionary[nn.Module, PreparedNetwork] = weakref.WeakKeyDictionary()


def prepared(network: nn.Module) -> Callable[..., Tensor]:
    if torch.compiler.is_compiling():  # which guards all that it reads
        return prepare(layers_of(network))
    if (entry := _prepared.get(network)) is None or not entry.is_current():
        entry = _prepared[network] = PreparedNetwork(network)
    return entry.run
