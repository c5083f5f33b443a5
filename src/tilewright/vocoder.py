"""Runs a vocoder's own layers, with each Snake and residual in the convolution before it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from tilewright.activations.api import Snake, snake
from tilewright.conv.api import convolve
from tilewright.conv.problem import Inputs
from tilewright.epilogues import ops
from tilewright.epilogues.api import Epilogue

__all__ = ["ResidualUnit", "SnakeOf", "run"]


class SnakeOf(NamedTuple):
    """Says that a module of yours is a Snake. It has `alpha`, and perhaps `beta`, one for each channel."""

    module: nn.Module
    logscale: bool = False


class ResidualUnit(NamedTuple):
    """`x + conv2(snake2(conv1(snake1(x))))`"""

    snake1: Snake | SnakeOf
    conv1: nn.Module
    snake2: Snake | SnakeOf
    conv2: nn.Module


Layer = ResidualUnit | SnakeOf | Callable[[Tensor], Tensor]


def run(layers: Sequence[Layer], x: Tensor) -> Tensor:
    """Applies the layers in order to x, [B, C, T]. Their parameters are read anew on every call.

    An `nn.Conv1d` or `nn.ConvTranspose1d` runs on Tilewright, with or without weight norm. It takes in the
    Snake or `nn.Tanh` that follows it, or the first Snake of a residual unit. Any other layer is called, as
    is one that has hooks or a `forward` of its own.
    """
    activated = None  # the activation that this layer starts with, if the layer before has applied it
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        if isinstance(layer, ResidualUnit):
            first = _activate(layer.snake1, x) if activated is None else activated
            hidden, ready = _convolve(layer.conv1, first, None, layer.snake2)
            second = _activate(layer.snake2, hidden) if ready is None else ready
            x, activated = _convolve(layer.conv2, second, x, following)
        elif _describe(layer) is not None:
            x, activated = _activate(layer, x) if activated is None else activated, None
        else:
            x, activated = _convolve(layer, x, None, following)
    return x


def is_untouched(module: nn.Module) -> bool:
    """Whether its class says all that a call of it does, but for weight norm."""
    hooks = [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]
    return "forward" not in vars(module) and all(isinstance(hook, WeightNorm) for hook in hooks)


def _describe(layer: Any) -> tuple[str, dict[str, Tensor]] | None:
    """The variant of an activation that can be fused, and its operands."""
    if type(layer) is nn.Tanh and is_untouched(layer):
        return "tanh", {}
    if type(layer) is Snake and is_untouched(layer):
        layer = SnakeOf(layer, layer.logscale)
    if not isinstance(layer, SnakeOf):
        return None
    alpha: Any = layer.module.alpha
    beta = getattr(layer.module, "beta", None)
    operands = {"alpha": alpha.view(-1, 1)} | ({} if beta is None else {"beta": beta.view(-1, 1)})
    return "logscale" if layer.logscale else "linear", operands


def _activate(layer: Any, x: Tensor) -> Tensor:
    if isinstance(layer, SnakeOf) and (found := _describe(layer)):
        return snake(x, found[1]["alpha"], found[1].get("beta"), logscale=layer.logscale)
    return layer(x)


def _convolve(conv: Any, x: Tensor, skip: Tensor | None, following: Any) -> tuple[Tensor, Tensor | None]:
    """`conv(x) + skip`, and the activation that `following` starts with. Only a unit gets both apart."""
    transposed = isinstance(conv, nn.ConvTranspose1d)
    stock = getattr(type(conv), "forward", None) in (nn.Conv1d.forward, nn.ConvTranspose1d.forward)
    if not (stock and conv.padding_mode == "zeros" and is_untouched(conv)):
        return conv(x) if skip is None else conv(x) + skip, None
    keeps = isinstance(following, ResidualUnit)
    variant, operands = _describe(following.snake1 if keeps else following) or (None, {})
    epilogue = _EPILOGUES[variant, "beta" in operands, skip is not None, keeps]
    bound = epilogue.bind(**operands, **({} if skip is None else {"skip": skip}))
    sizes = conv.stride, conv.padding, conv.output_padding, conv.dilation, conv.groups
    outputs = convolve(Inputs(x, *_weight_of(conv), conv.bias), transposed, *sizes, bound, "auto")
    return outputs[0], None if variant is None else outputs[-1]


def _weight_of(conv: Any) -> tuple[Tensor, Tensor | None]:
    """The weight; or the direction and the magnitude of weight norm, which the kernels fold."""
    for hook in conv._forward_pre_hooks.values():  # the older form, whose `weight` is stale until a call
        if hook.name == "weight":
            return (conv.weight_v, conv.weight_g) if hook.dim == 0 else (hook.compute_weight(conv), None)
    steps = getattr(getattr(conv, "parametrizations", None), "weight", None)
    if steps is not None and [(type(x).__name__, getattr(x, "dim", None)) for x in steps] == [
        ("_WeightNorm", 0)
    ]:
        return steps.original1, steps.original0
    return conv.weight, None


def _trace(variant: str | None, has_beta: bool, has_skip: bool, keeps: bool) -> Epilogue:
    """Operands that it does not use keep their defaults."""

    def function(acc: Any, alpha: Any = 0.0, beta: Any = 0.0, skip: Any = 0.0) -> tuple[Any, ...]:
        total = acc + skip if has_skip else acc
        if variant is None:
            return (total,)
        if variant == "tanh":
            activated = ops.tanh(total)
        else:
            activated = ops.snake(total, alpha, beta if has_beta else None, logscale=variant == "logscale")
        return (total, activated) if keeps else (activated,)

    return Epilogue(function)


_EITHER = (False, True)
_KINDS = itertools.product((None, "tanh", "linear", "logscale"), _EITHER, _EITHER, _EITHER)
_EPILOGUES = {kind: _trace(*kind) for kind in _KINDS}
"""Traced ahead, since `torch.compile` cannot follow a trace."""
