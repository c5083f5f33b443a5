"""What can stand in a vocoder's list of layers, besides its own modules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilewright.activations.api import Snake


class SnakeOf(NamedTuple):
    """Says that a module of yours is a Snake. It has `alpha`, and perhaps `beta`, one for each channel."""

    module: nn.Module
    logscale: bool = False
    """It is needed only if the module has no `logscale` or `alpha_logscale` of its own."""


class ResidualUnit(NamedTuple):
    """`x + conv2(snake2(conv1(snake1(x))))`"""

    snake1: "Snake | SnakeOf | AntiAliased"
    conv1: nn.Module
    snake2: "Snake | SnakeOf | AntiAliased"
    conv2: nn.Module


class CroppingUnit(ResidualUnit):
    """A residual unit that crops both ends of x if `conv1` shortens it, as DAC's does without padding."""


class NoiseUnit(NamedTuple):
    """`x + noise * conv(x)`, with one normal random number for each time step."""

    conv: nn.Module


class Padded(NamedTuple):
    """Says that `wrapper` only pads the input of `conv` with zeros, or crops a transposed one's output."""

    wrapper: nn.Module
    conv: nn.Module
    left: int
    right: int


class AntiAliased(NamedTuple):
    """A Snake at twice the sample rate, between BigVGAN's two filters."""

    snake: SnakeOf
    up: Tensor
    down: Tensor


class Averaged(NamedTuple):
    """The mean of several lists of layers, each applied to x."""

    branches: Sequence[Sequence[Any]]


class Added(NamedTuple):
    """x plus the result of `layers` on the side input."""

    layers: Sequence[Any]


Layer = (
    ResidualUnit | SnakeOf | NoiseUnit | Padded | AntiAliased | Averaged | Added | Callable[[Tensor], Tensor]
)
