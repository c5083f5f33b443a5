"""The small, hard input on which a tuned anti-aliased Snake is tried."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.activations.anti_aliased import reference
from tilewright.activations.anti_aliased.problem import TAPS, AntiAliasedOptions
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.trial import normals


def trial_error(run: Callable[[Sequence[Any], AntiAliasedOptions], Any], device: torch.device) -> float:
    """Lopsided filters, a ragged length with an interior, and channels that do not fill a warp."""
    x, *others = normals((2, 24, 1001), (1, 1, TAPS), (1, 1, TAPS), (24,), (24,))
    tensors, options = [x, *(y / 4 for y in others)], AntiAliasedOptions(logscale=True)
    [got] = run([y.to(device) for y in tensors], options)
    return relative_error(got.cpu(), reference.anti_aliased(tensors, options)[0])
