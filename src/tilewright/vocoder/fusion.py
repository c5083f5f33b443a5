"""Runs a vocoder's own layers, with each Snake and residual in the convolution before it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from tilewright.activations.api import Snake, snake
from tilewright.conv.api import convolve
from tilewright.conv.problem import ConvInputs
from tilewright.epilogues import ops
from tilewright.epilogues.api import Epilogue
from tilewright.runtime.compat import CONVOLUTION_METHODS, WEIGHT_NORM, forward_pre_hooks, has_other_hooks


class SnakeOf(NamedTuple):
    """Says that a module of yours is a Snake. It has `alpha`, and perhaps `beta`, one for each channel."""

    module: nn.Module
    logscale: bool = False
    """It is needed only if the module has no `logscale` or `alpha_logscale` of its own."""


class ResidualUnit(NamedTuple):
    """`x + conv2(snake2(conv1(snake1(x))))`"""

    snake1: Snake | SnakeOf
    conv1: nn.Module
    snake2: Snake | SnakeOf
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


Layer = ResidualUnit | SnakeOf | NoiseUnit | Padded | Callable[[Tensor], Tensor]


def run(layers: Sequence[Layer], x: Tensor) -> Tensor:
    """Applies the layers in order to x, [B, C, T]. Their parameters are read anew on every call.

    An `nn.Conv1d` or `nn.ConvTranspose1d` runs on Tilewright, with or without weight norm. It takes in the
    Snake or `nn.Tanh` that follows it, or the first Snake of a residual unit. Any other layer is called, as
    is one that has hooks or a `forward` of its own.
    """
    activated = None  # the activation that this layer starts with, if the layer before has applied it
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        if isinstance(layer, ResidualUnit):
            first = _apply(layer.snake1, x) if activated is None else activated
            hidden, ready = _convolve(layer.conv1, first, layer.snake2)
            second = _apply(layer.snake2, hidden) if ready is None else ready
            if isinstance(layer, CroppingUnit) and (excess := (x.shape[-1] - hidden.shape[-1]) // 2) > 0:
                x = x[..., excess:-excess]
            x, activated = _convolve(layer.conv2, second, following, skip=x)
        elif isinstance(layer, NoiseUnit):
            noise = torch.randn(x.shape[0], 1, x.shape[2], dtype=x.dtype, device=x.device)
            x, activated = _convolve(layer.conv, x, following, skip=x, noise=noise)
        elif _describe(layer) is not None:
            x, activated = _apply(layer, x) if activated is None else activated, None
        else:
            x, activated = _convolve(layer, x, following)
    return x


def fused_convolutions(layers: Sequence[Any]) -> Iterator[nn.Module]:
    """The convolutions that `run` would give to Tilewright."""
    for layer in layers:
        if isinstance(layer, ResidualUnit | NoiseUnit):
            yield from fused_convolutions(layer)
        elif _is_fusable(layer):
            yield layer.conv if isinstance(layer, Padded) else layer


def is_untouched(module: nn.Module) -> bool:
    """Whether its class says all that a call of it does, but for weight norm."""
    only_norm = all(isinstance(x, WeightNorm) and x.name == "weight" for x in forward_pre_hooks(module))
    patched = any(name in vars(module) for name in CONVOLUTION_METHODS)
    return only_norm and not has_other_hooks(module) and not patched


def _is_fusable(layer: Any) -> bool:
    """Whether it is one of PyTorch's own convolutions, with no more than zeros for padding."""
    if isinstance(layer, Padded):
        return _is_fusable(layer.conv) and layer.conv.padding == (0,)
    base = nn.ConvTranspose1d if isinstance(layer, nn.ConvTranspose1d) else nn.Conv1d
    inherits = all(getattr(type(layer), x, None) is getattr(base, x, None) for x in CONVOLUTION_METHODS)
    return isinstance(layer, base) and inherits and layer.padding_mode == "zeros" and is_untouched(layer)


def _describe(layer: Any) -> tuple[str, dict[str, Tensor]] | None:
    """The variant of an activation that can be fused, and its operands."""
    if type(layer) is nn.Tanh and is_untouched(layer):
        return "tanh", {}
    if type(layer) is Snake:
        layer = SnakeOf(layer)
    if not (isinstance(layer, SnakeOf) and is_untouched(layer.module)):
        return None
    alpha: Any = layer.module.alpha
    beta = getattr(layer.module, "beta", None)
    operands = {"alpha": alpha.view(-1, 1)} | ({} if beta is None else {"beta": beta.view(-1, 1)})
    return "logscale" if _is_logscale(layer) else "linear", operands


def _is_logscale(layer: SnakeOf) -> bool:
    for name in ("logscale", "alpha_logscale"):  # as in Oobleck, and in BigVGAN
        if isinstance(own := getattr(layer.module, name, None), bool):
            if layer.logscale and not own:
                module = type(layer.module).__name__
                raise ValueError(f"SnakeOf has logscale=True, but its {module} has {name}=False")
            return own
    return layer.logscale


def _apply(layer: Any, x: Tensor) -> Tensor:
    """A layer on its own. One that Tilewright does not know gets the layout that PyTorch would give it."""
    variant, operands = _describe(layer) or (None, {})
    if operands:
        return snake(x, operands["alpha"], operands.get("beta"), logscale=variant == "logscale")
    module = layer[0] if isinstance(layer, SnakeOf | Padded) else layer
    return module(x if variant else x.contiguous())


def _convolve(layer: Any, x: Tensor, following: Any, **residual: Tensor) -> tuple[Tensor, Tensor | None]:
    """`noise * layer(x) + skip`, and the activation that `following` starts with. Only a unit gets both.

    Args:
        residual: Nothing, `skip`, or `skip` and `noise`.
    """
    if not _is_fusable(layer):
        return _add_residual(_apply(layer, x), **residual), None
    conv: Any = layer.conv if isinstance(layer, Padded) else layer
    padding = conv.padding if conv is layer else (layer.left, layer.right)
    transposed = isinstance(conv, nn.ConvTranspose1d)
    keeps = isinstance(following, ResidualUnit)
    variant, operands = _describe(following.snake1 if keeps else following) or (None, {})
    bound = _EPILOGUES[variant, "beta" in operands, tuple(residual), keeps].bind(**operands, **residual)
    sizes = conv.stride, padding, conv.output_padding, conv.dilation, conv.groups
    outputs = convolve(ConvInputs(x, *_weight_of(conv), conv.bias), transposed, *sizes, bound, "auto")
    return outputs[0], None if variant is None else outputs[-1]


def _add_residual(y: Any, skip: Any = None, noise: Any = None) -> Any:
    scaled = y if noise is None else y * noise
    return scaled if skip is None else scaled + skip


def _weight_of(conv: Any) -> tuple[Tensor, Tensor | None]:
    """The weight; or the direction and the magnitude of weight norm, which the kernels fold."""
    for hook in forward_pre_hooks(conv):  # the older form, whose `weight` is stale until a call
        return (conv.weight_v, conv.weight_g) if hook.dim == 0 else (hook.compute_weight(conv), None)
    steps: Any = getattr(getattr(conv, "parametrizations", None), "weight", ())
    if len(steps) == 1 and type(steps[0]) is WEIGHT_NORM and steps[0].dim == 0:
        return steps.original1, steps.original0
    return conv.weight, None


def _trace(variant: str | None, has_beta: bool, residual: tuple[str, ...], keeps: bool) -> Epilogue:
    """Operands that it does not use keep their defaults."""

    def function(
        acc: Any, alpha: Any = 0.0, beta: Any = 0.0, skip: Any = 0.0, noise: Any = 0.0
    ) -> tuple[Any, ...]:
        total = _add_residual(acc, *(skip, noise)[: len(residual)])
        if variant is None:
            return (total,)
        if variant == "tanh":
            activated = ops.tanh(total)
        else:
            activated = ops.snake(total, alpha, beta if has_beta else None, logscale=variant == "logscale")
        return (total, activated) if keeps else (activated,)

    return Epilogue(function)


_EITHER = (False, True)
_RESIDUALS = ((), ("skip",), ("skip", "noise"))
_KINDS = itertools.product((None, "tanh", "linear", "logscale"), _EITHER, _RESIDUALS, _EITHER)
_EPILOGUES = {kind: _trace(*kind) for kind in _KINDS}
"""Every epilogue that `run` can need. They are traced ahead, since `torch.compile` cannot follow a trace."""
