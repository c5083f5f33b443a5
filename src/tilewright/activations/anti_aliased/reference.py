"""The activation in plain PyTorch: the specification, the `torch` backend, and the source of gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.activations.anti_aliased.problem import TAPS, AntiAliasedOptions
from tilewright.activations.reference import snake


def anti_aliased(tensors: Sequence[Any], options: AntiAliasedOptions) -> list[Tensor]:
    """Both filters replicate their input's edges. The result is channels-last."""
    given, up, down, alpha, beta = tensors
    x = given.to(torch.promote_types(given.dtype, torch.float32))
    # The upsampled samples 2 p - 1 and 2 p have one window, with the even and the odd taps.
    windows = F.pad(x, (3, 3), mode="replicate").unfold(2, TAPS // 2, 1)[..., None]
    doubled = 2 * (windows * up.reshape(-1, 2).flip(0)).sum(-2).flatten(2)[..., 1:-1]
    activated = snake(doubled, alpha[:, None], None if beta is None else beta[:, None], options.logscale)
    y = (F.pad(activated, (5, 6), mode="replicate").unfold(2, TAPS, 2) * down).sum(-1)
    return [allocate(given).copy_(y)]


def allocate(x: Tensor) -> Tensor:
    _, channels, length = x.shape
    return x.new_empty_strided(x.shape, (length * channels, 1, channels))
