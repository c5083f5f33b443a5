"""A cache whose key is the specs of a call's tensors."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch

from tilewright.runtime.tensors import VECTOR_BYTES, spec_of

T = TypeVar("T")

CAPACITY = 1024

_Guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
"""Compares tensors' shapes, strides, dtypes and devices with those that it was made from. It is private."""


class SpecCache(Generic[T]):
    """Turns `function(specs, *rest)` into a memoised function of `(tensors, *rest)`. A tensor can be None.

    Reading the specs in Python would be a quarter of a decode's host time. So a cheap hint finds the
    entry that probably fits, and PyTorch's C++ guard confirms it.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._by_specs = functools.lru_cache(CAPACITY)(function)
        self._by_hint: dict[Hashable, tuple[Any, T]] = {}

    def __call__(self, tensors: Sequence[Any], *rest: Hashable) -> T:
        present = [x for x in tensors if x is not None]
        hint = (rest, tensors[0].shape, *map(type, tensors), *[x.data_ptr() % VECTOR_BYTES for x in present])
        entry = self._by_hint.get(hint)
        if entry is not None and entry[0].check(*present):
            return entry[1]

        value = self._by_specs(tuple(None if x is None else spec_of(x) for x in tensors), *rest)
        if _Guard is not None:
            if len(self._by_hint) >= CAPACITY:
                self._by_hint.clear()
            sizes, strides = [list(x.shape) for x in present], [list(x.stride()) for x in present]
            guard = _Guard(*present, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
            self._by_hint[hint] = guard, value
        return value

    def cache_clear(self) -> None:
        self._by_specs.cache_clear()
        self._by_hint.clear()
