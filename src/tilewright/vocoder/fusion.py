"""Runs a vocoder's own layers, with each Snake and residual in the convolution before it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from tilewright.activations.anti_aliased.op import anti_aliased_snake
from tilewright.activations.api import Snake, snake
from tilewright.conv.api import convolve
from tilewright.conv.problem import ConvInputs
from tilewright.epilogues import ops
from tilewright.epilogues.api import Epilogue
from tilewright.runtime.compat import CONVOLUTION_METHODS, WEIGHT_NORM, forward_pre_hooks, has_other_hooks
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


def run(layers: Sequence[Layer], x: Tensor) -> Tensor:
    """Applies the layers in order to x, [B, C, T]. Their parameters are read anew on every call.

    An `nn.Conv1d` or `nn.ConvTranspose1d` runs on Tilewright, with or without weight norm. It takes in the
    Snake, `nn.Tanh`, `nn.LeakyReLU` or `nn.ELU` that follows it, or the first Snake of a residual unit. Any
    other layer is called, as is one that has hooks or a `forward` of its own.
    """
    return _run(layers, x)


def _run(layers: Sequence[Layer], x: Tensor, **ending: Any) -> Tensor:
    """`ending` has the `share` and the `others` of `_add_residual`, which a last unit takes in."""
    activated = None  # the activation that this layer starts with, if the layer before has applied it
    for layer, following in zip(layers, [*layers[1:], None], strict=False):
        if isinstance(layer, ResidualUnit):
            first = _apply(layer.snake1, x) if activated is None else activated
            hidden, ready = _convolve(layer.conv1, first, layer.snake2)
            second = _apply(layer.snake2, hidden) if ready is None else ready
            if isinstance(layer, CroppingUnit) and (excess := (x.shape[-1] - hidden.shape[-1]) // 2) > 0:
                x = x[..., excess:-excess]
            own, ending = (ending, {}) if following is None else ({}, ending)
            x, activated = _convolve(layer.conv2, second, following, skip=x, **own)
        elif isinstance(layer, Averaged):
            share = 1 / len(layer.branches)
            total = _run(layer.branches[0], x, share=share)
            for branch in layer.branches[1:]:
                total = _run(branch, x, share=share, others=total)
            x, activated = total, None
        elif isinstance(layer, Added):
            x, activated = _run(layer.layers, layer.signal, share=1.0, others=x), None
        elif isinstance(layer, NoiseUnit):
            noise = torch.randn(x.shape[0], 1, x.shape[2], dtype=x.dtype, device=x.device)
            x, activated = _convolve(layer.conv, x, following, skip=x, noise=noise)
        elif _describe(layer) is not None:
            x, activated = _apply(layer, x) if activated is None else activated, None
        else:
            x, activated = _convolve(layer, x, following)
    return _add_residual(x, **ending)


def fused_convolutions(layers: Sequence[Any]) -> Iterator[nn.Module]:
    """The convolutions that `run` would give to Tilewright."""
    for layer in layers:
        if isinstance(layer, ResidualUnit | NoiseUnit):
            yield from fused_convolutions(layer)
        elif isinstance(layer, Averaged | Added):
            for branch in layer.branches if isinstance(layer, Averaged) else [layer.layers]:
                yield from fused_convolutions(branch)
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


def _describe(layer: Any) -> tuple[str, dict[str, Any]] | None:
    """The variant of an activation that can be fused, and its operands."""
    if type(layer) is nn.Tanh and is_untouched(layer):
        return "tanh", {}
    if type(layer) is nn.LeakyReLU and is_untouched(layer):
        return "leaky_relu", {"alpha": layer.negative_slope}
    if type(layer) is nn.ELU and is_untouched(layer):
        return "elu", {"alpha": layer.alpha}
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
    if isinstance(layer, AntiAliased):
        module: Any = layer.snake.module
        parameters = module.alpha, getattr(module, "beta", None)
        return anti_aliased_snake(x, layer.up, layer.down, *parameters, logscale=_is_logscale(layer.snake))
    variant, operands = _describe(layer) or (None, {})
    if variant in ("linear", "logscale"):
        return snake(x, operands["alpha"], operands.get("beta"), logscale=variant == "logscale")
    module = layer[0] if isinstance(layer, SnakeOf | Padded) else layer
    return module(x if variant else x.contiguous())


def _convolve(layer: Any, x: Tensor, following: Any, **residual: Any) -> tuple[Tensor, Tensor | None]:
    """`_add_residual(layer(x))`, and the activation that `following` starts with. Only a unit gets both.

    Args:
        residual: Has the names of one of `_RESIDUALS`.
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


def _add_residual(y: Any, skip: Any = None, noise: Any = None, share: Any = None, others: Any = None) -> Any:
    """`(y * noise + skip) * share + others`, without the parts that are not given."""
    for factor, term in ((noise, skip), (share, others)):
        y = y if factor is None else y * factor
        y = y if term is None else y + term
    return y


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
        acc: Any,
        alpha: Any = 0.0,
        beta: Any = 0.0,
        skip: Any = 0.0,
        noise: Any = 0.0,
        share: Any = 0.0,
        others: Any = 0.0,
    ) -> tuple[Any, ...]:
        given = {"skip": skip, "noise": noise, "share": share, "others": others}
        total = _add_residual(acc, **{name: given[name] for name in residual})
        if variant is None:
            return (total,)
        if variant == "tanh":
            activated = ops.tanh(total)
        elif variant in ("leaky_relu", "elu"):
            activated = getattr(ops, variant)(total, alpha)
        else:
            activated = ops.snake(total, alpha, beta if has_beta else None, logscale=variant == "logscale")
        return (total, activated) if keeps else (activated,)

    return Epilogue(function)


_EITHER = (False, True)
_RESIDUALS = ((), ("skip",), ("skip", "noise"), ("skip", "share"), ("skip", "share", "others"))
_KINDS = [
    *itertools.product((None, "tanh", "leaky_relu", "elu"), [False], _RESIDUALS, _EITHER),
    *itertools.product(("linear", "logscale"), _EITHER, _RESIDUALS, _EITHER),
]
_EPILOGUES = {kind: _trace(*kind) for kind in _KINDS}
"""Every epilogue that `run` can need. They are traced ahead, since `torch.compile` cannot follow a trace."""
