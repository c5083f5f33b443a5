"""Keeps a network's prepared layers for as long as nobody changes its modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.integrations.vocoders.models import layers_of
from tilewright.runtime.compat import dicts_of
from tilewright.vocoder.fusion import prepare

KEY = "_tilewright_prepared"


class PreparedNetwork:
    """It lives in its network, and refers to neither that nor its parameters, so all are freed as before."""

    def __init__(self, network: nn.Module) -> None:
        self.run = prepare(layers_of(network))
        _, *self._parts = network.modules()
        own = [dicts_of(module) for module in network.modules()]
        self._parameters = [parameters for _, parameters, *_ in own]
        self._dicts = [x for attributes, _, *rest in own for x in (attributes, *rest)][1:]
        self._copies, self._summary = [*map(dict, self._dicts)], self._summarise(network)

    def _summarise(self, network: nn.Module) -> list[Any]:
        """Parameters are read on every call, so it only matters whether they are there."""
        present = [x is None for parameters in self._parameters for x in parameters.values()]
        return [vars(network) | {KEY: None}, present, *map(type, self._parts)]

    def is_current(self, network: nn.Module) -> bool:
        """Comparing dicts is quick, since it passes over values that are the same object."""
        try:
            return self._dicts == self._copies and self._summary == self._summarise(network)
        except (RuntimeError, ValueError):  # a tensor or an array, which compares to no bool, was replaced
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved or copied network has an empty tuple in its place."""
        return tuple, ()


def prepared(network: nn.Module) -> Callable[..., Tensor]:
    if torch.compiler.is_compiling():  # which guards all that it reads
        return prepare(layers_of(network))
    entry: Any = vars(network).get(KEY)
    if not (entry and entry.is_current(network)):
        entry = vars(network)[KEY] = PreparedNetwork(network)
    return entry.run
