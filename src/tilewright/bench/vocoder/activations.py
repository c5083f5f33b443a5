"""Snake alone, and the anti-aliased Snake, at the sizes that BigVGAN has for ten seconds."""

import functools
import itertools
from collections import deque
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.activations.anti_aliased.op import anti_aliased_snake
from tilewright.activations.api import snake
from tilewright.bench.report import OURS

SIZES = [(768, 3752), (192, 30_016), (24, 240_128), (192, 480_256)]
"""Channels and samples. The last is as large as a batch of 16."""
ROTATION = 8
"""The calls in a graph. Alone, a call this short would be timed with microseconds of launching."""


def _stock_snake(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return x + (alpha.exp()[:, None] * x).sin().square() / (beta.exp()[:, None] + 1e-9)


def _stock_anti_aliased(x: Tensor, alpha: Tensor, beta: Tensor, taps: Tensor) -> Tensor:
    bank, groups = taps.expand(len(alpha), -1, -1), len(alpha)
    x = 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), bank, stride=2, groups=groups)[..., 15:-15]
    return F.conv1d(F.pad(_stock_snake(x, alpha, beta), (5, 6), "replicate"), bank, stride=2, groups=groups)


def activation_rivals(
    channels: int, samples: int, anti_aliased: bool, device: torch.device
) -> tuple[dict[str, Callable[[], Tensor]], Tensor]:
    """Returns each rival's call, in the memory layout that it has inside a model, and the float32 result."""
    x = torch.randn(1, channels, samples, device=device).bfloat16()
    alpha, beta = (0.3 * torch.randn(2, channels, device=device)).bfloat16()
    window = torch.kaiser_window(12, periodic=False, beta=4.7)
    taps = window * torch.sinc((torch.arange(12) - 5.5) / 2)
    taps = (taps / taps.sum()).to(x)[None, None]
    stock: Callable[..., Tensor] = _stock_anti_aliased if anti_aliased else _stock_snake
    parameters = [alpha, beta, *[taps] * anti_aliased]
    ours = (
        functools.partial(anti_aliased_snake, up=taps, down=taps, alpha=alpha, beta=beta, logscale=True)
        if anti_aliased
        else functools.partial(snake, alpha=alpha[:, None], beta=beta[:, None], logscale=True)
    )
    torch.compiler.reset()
    peers = {"eager": stock, "compiled": torch.compile(stock, dynamic=False)}
    calls = {name: in_rotation(peer, x, *parameters) for name, peer in peers.items()}
    return {OURS: in_rotation(ours, x.mT.contiguous().mT), **calls}, stock(
        *(y.float() for y in (x, *parameters))
    )


def in_rotation(function: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Callable[[], Tensor]:
    """Each of `ROTATION` calls in a row has an input and an output of its own, so it finds neither in L2."""
    inputs, outputs = itertools.cycle([x.clone() for _ in range(ROTATION)]), deque[Tensor](maxlen=ROTATION)

    def call() -> Tensor:
        outputs.append(function(next(inputs), *parameters))
        return outputs[-1]

    return call
