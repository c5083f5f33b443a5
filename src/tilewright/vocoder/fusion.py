"""Runs a vocoder's own layers, with each Snake and residual in the convolution before it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.activations.anti_aliased.op import anti_aliased_snake
from tilewright.activations.api import snake
from tilewright.vocoder.convolution import Convolution, add_residual, fuse
from tilewright.vocoder.layers import (
    Added,
    AntiAliased,
    Averaged,
    CroppingUnit,
    Layer,
    NoiseUnit,
    Padded,
    ResidualUnit,
    SnakeOf,
)
from tilewright.vocoder.modules import describe, is_fusable

Step = Callable[[Tensor, Any, Any], tuple[Tensor, Tensor | None]]
"""Takes x, the activation that the layer starts with if the one before has applied it, and the side input.

Returns the first two for the next layer.
"""


def run(layers: Sequence[Layer], x: Tensor) -> Tensor:
    """Applies the layers in order to x, [B, C, T]. Their parameters are read anew on every call.

    An `nn.Conv1d` or `nn.ConvTranspose1d` runs on Tilewright, with or without weight norm. It takes in the
    Snake, `nn.Tanh`, `nn.LeakyReLU` or `nn.ELU` that follows it, or the first Snake of a residual unit. Any
    other layer is called, as is one that has hooks or a `forward` of its own.
    """
    return prepare(layers)(x)


def prepare(layers: Sequence[Layer], share: float | None = None, adds: bool = False) -> Callable[..., Tensor]:
    """Looks at the layers once. The result takes x, and reads nothing but their tensors anew.

    It also takes `side`, the input of `Added` layers. With a `share` it scales its result by that, and if it
    `adds`, it takes `others` to add to that. A last residual unit does both in its epilogue.
    """
    ending = () if share is None else ("share", "others") if adds else ("share",)
    unit = layers[-1] if ending and isinstance(layers[-1], ResidualUnit) else None
    pairs = list(zip(layers, [*layers[1:], None], strict=False))
    steps = [_step(*pair) for pair in (pairs if unit is None else pairs[:-1])]
    last = None if unit is None else _unit(unit, None, ending, share)

    def apply(x: Tensor, side: Tensor | None = None, others: Tensor | None = None) -> Tensor:
        activated = None
        for step in steps:
            x, activated = step(x, activated, side)
        if last is not None:
            return last(x, activated, side, others)[0]
        return add_residual(x, others=others, share=share)

    return apply


def fused_convolutions(layers: Sequence[Any]) -> Iterator[nn.Module]:
    """The convolutions that `run` would give to Tilewright."""
    for layer in layers:
        if isinstance(layer, ResidualUnit | NoiseUnit):
            yield from fused_convolutions(layer)
        elif isinstance(layer, Averaged | Added):
            for branch in layer.branches if isinstance(layer, Averaged) else [layer.layers]:
                yield from fused_convolutions(branch)
        elif is_fusable(layer):
            yield layer.conv if isinstance(layer, Padded) else layer


def _step(layer: Any, following: Any) -> Step:
    if isinstance(layer, ResidualUnit):
        return _unit(layer, following)
    if isinstance(layer, NoiseUnit):
        return functools.partial(_add_noise, _convolution(layer.conv, following, ("skip", "noise")))
    if isinstance(layer, Averaged):
        branches = [prepare(x, 1 / len(layer.branches), adds=n > 0) for n, x in enumerate(layer.branches)]
        return functools.partial(_sum_branches, branches)
    if isinstance(layer, Added):
        branch = prepare(layer.layers, 1.0, adds=True)
        return lambda x, activated, side: (branch(side, None, x), None)
    if describe(layer).variant is not None:
        alone = _alone(layer)
        return lambda x, activated, side: (alone(x) if activated is None else activated, None)
    convolve = _convolution(layer, following)
    return lambda x, activated, side: convolve(x)


def _unit(unit: ResidualUnit, following: Any, ending: tuple[str, ...] = (), share: Any = None) -> Convolution:
    snake1, conv1, snake2 = _alone(unit.snake1), _convolution(unit.conv1, unit.snake2), _alone(unit.snake2)
    conv2 = _convolution(unit.conv2, following, ("skip", *ending), share)

    def step(x: Tensor, activated: Any, side: Any, others: Any = None) -> tuple[Tensor, Tensor | None]:
        hidden, ready = conv1(snake1(x) if activated is None else activated)
        if isinstance(unit, CroppingUnit) and (excess := (x.shape[-1] - hidden.shape[-1]) // 2) > 0:
            x = x[..., excess:-excess]
        return conv2(snake2(hidden) if ready is None else ready, x, None, others)

    return step


def _add_noise(convolve: Convolution, x: Tensor, *_: Any) -> tuple[Tensor, Tensor | None]:
    return convolve(x, x, torch.randn(x.shape[0], 1, x.shape[2], dtype=x.dtype, device=x.device))


def _sum_branches(branches: list[Callable[..., Tensor]], x: Tensor, activated: Any, side: Any) -> Any:
    total = None
    for branch in branches:
        total = branch(x, side, total)
    return total, None


def _convolution(
    layer: Any, following: Any, residual: tuple[str, ...] = (), share: Any = None
) -> Convolution:
    """Only a unit that follows needs the sum as well as its activation."""
    if is_fusable(layer):
        keeps = isinstance(following, ResidualUnit)
        return fuse(layer, describe(following.snake1 if keeps else following), keeps, residual, share or 1.0)
    alone = _alone(layer)
    return lambda x, skip=None, noise=None, others=None: (
        add_residual(alone(x), skip, noise, others, share),
        None,
    )


def _alone(layer: Any) -> Callable[[Tensor], Tensor]:
    """A layer on its own. One that Tilewright does not know gets the layout that PyTorch would give it."""
    activation = describe(layer.snake if isinstance(layer, AntiAliased) else layer)
    own, logscale = activation.snake, activation.variant == "logscale"
    if isinstance(layer, AntiAliased):
        return lambda x: anti_aliased_snake(
            x, layer.up, layer.down, own.alpha, own.beta if activation.has_beta else None, logscale=logscale
        )
    if own is not None:
        return lambda x: snake(x, *activation.read(), logscale=logscale)
    module = layer[0] if isinstance(layer, SnakeOf | Padded) else layer
    return lambda x: module(x if activation.variant else x.contiguous())
