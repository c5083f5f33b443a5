"""Reads a vocoder's own modules: whether they can be fused, and what they hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm

from tilewright.activations.api import Snake
from tilewright.runtime.compat import CONVOLUTION_METHODS, WEIGHT_NORM, forward_pre_hooks, has_other_hooks
from tilewright.vocoder.layers import Padded, SnakeOf


class Activation(NamedTuple):
    """One that an epilogue can apply. With no `variant` it is the identity."""

    variant: str | None = None
    slope: float = 0.0
    """That of a leaky ReLU, or an ELU's factor."""
    snake: Any = None
    has_beta: bool = False

    def read(self) -> tuple[Any, Any]:
        """Snake's alpha and beta, as [C, 1]."""
        if self.snake is None:
            return None, None
        return self.snake.alpha.view(-1, 1), self.snake.beta.view(-1, 1) if self.has_beta else None


def is_untouched(module: nn.Module) -> bool:
    """Whether its class says all that a call of it does, but for weight norm."""
    only_norm = all(isinstance(x, WeightNorm) and x.name == "weight" for x in forward_pre_hooks(module))
    patched = any(name in vars(module) for name in CONVOLUTION_METHODS)
    return only_norm and not has_other_hooks(module) and not patched


def is_fusable(layer: Any) -> bool:
    """Whether it is one of PyTorch's own convolutions, with no more than zeros for padding."""
    if isinstance(layer, Padded):
        return is_fusable(layer.conv) and layer.conv.padding == (0,)
    base = nn.ConvTranspose1d if isinstance(layer, nn.ConvTranspose1d) else nn.Conv1d
    inherits = all(getattr(type(layer), x, None) is getattr(base, x, None) for x in CONVOLUTION_METHODS)
    return isinstance(layer, base) and inherits and layer.padding_mode == "zeros" and is_untouched(layer)


def describe(layer: Any) -> Activation:
    if type(layer) is Snake:
        layer = SnakeOf(layer)
    if isinstance(layer, SnakeOf) and is_untouched(layer.module):
        variant, beta = "logscale" if _is_logscale(layer) else "linear", getattr(layer.module, "beta", None)
        return Activation(variant, snake=layer.module, has_beta=beta is not None)
    if type(layer) is nn.Tanh and is_untouched(layer):
        return Activation("tanh")
    if type(layer) is nn.LeakyReLU and is_untouched(layer):
        return Activation("leaky_relu", float(layer.negative_slope))
    if type(layer) is nn.ELU and is_untouched(layer):
        return Activation("elu", float(layer.alpha))
    return Activation()


def _is_logscale(layer: SnakeOf) -> bool:
    for name in ("logscale", "alpha_logscale"):  # as in Oobleck, and in BigVGAN
        if isinstance(own := getattr(layer.module, name, None), bool):
            if layer.logscale and not own:
                module = type(layer.module).__name__
                raise ValueError(f"SnakeOf has logscale=True, but its {module} has {name}=False")
            return own
    return layer.logscale


def weight_reader(conv: Any) -> Callable[[], tuple[Tensor, Tensor | None]]:
    """Reads the weight; or the direction and the magnitude of weight norm, which the kernels fold."""
    if hooks := forward_pre_hooks(conv):  # the older form, whose `weight` is stale until a call
        if hooks[0].dim == 0:
            return lambda: (conv.weight_v, conv.weight_g)
        return lambda: (hooks[0].compute_weight(conv), None)
    steps: Any = getattr(getattr(conv, "parametrizations", None), "weight", ())
    if len(steps) == 1 and type(steps[0]) is WEIGHT_NORM and steps[0].dim == 0:
        return lambda: (steps.original1, steps.original0)
    return lambda: (conv.weight, None)
