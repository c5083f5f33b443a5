"""One of a vocoder's convolutions, with the sums and the activation that follow it as its epilogue."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tilewright.conv import op
from tilewright.conv.api import conv_options
from tilewright.epilogues import ops
from tilewright.epilogues.trace import trace
from tilewright.runtime.compat import is_any_autocast_enabled
from tilewright.runtime.modes import autocast
from tilewright.vocoder.layers import Padded
from tilewright.vocoder.modules import Activation, weight_reader

Convolution = Callable[..., tuple[Tensor, Tensor | None]]
"""Takes x and the tensors of `add_residual`. Returns that sum, and its activation if there is one.

Unless it is told to keep the sum, the activation takes its place.
"""


def add_residual(y: Any, skip: Any = None, noise: Any = None, others: Any = None, share: Any = None) -> Any:
    """`(y * noise + skip) * share + others`, without the parts that are not given."""
    for factor, term in ((noise, skip), (share, others)):
        y = y if factor is None else y * factor
        y = y if term is None else y + term
    return y


def fuse(
    layer: Any, activation: Activation, keeps: bool, residual: tuple[str, ...], share: float = 1.0
) -> Convolution:
    """`residual` names the arguments of `add_residual` that count, and is one of `_RESIDUALS`."""
    conv: Any = layer.conv if isinstance(layer, Padded) else layer
    padding = conv.padding if conv is layer else (layer.left, layer.right)
    sizes = conv.stride, padding, conv.output_padding, conv.dilation, conv.groups
    given = {"alpha": activation.snake is not None, "beta": activation.has_beta}
    given |= {name: name in residual for name in ("skip", "noise", "others")}
    numbers = *(0.0 for is_tensor in given.values() if not is_tensor), share, activation.slope
    graph = _GRAPHS[activation.variant, activation.has_beta, residual, keeps]
    transposed, read_weight = isinstance(conv, nn.ConvTranspose1d), weight_reader(conv)
    options = conv_options(transposed, conv.kernel_size[0], *sizes, graph, numbers)

    def convolve(x: Tensor, skip: Any = None, noise: Any = None, others: Any = None) -> tuple[Tensor, Any]:
        weight, magnitude = read_weight()
        if is_any_autocast_enabled():
            x, weight = autocast(x), autocast(weight)
        operands = *activation.read(), skip, noise, others, None, None
        outputs = op.call((x, weight, magnitude, conv.bias, *operands), options, "auto")
        return outputs[0], None if activation.variant is None else outputs[-1]

    return convolve


def _trace(variant: str | None, has_beta: bool, residual: tuple[str, ...], keeps: bool) -> str:
    """Operands that it does not use are numbers."""

    def function(
        acc: Any, alpha: Any, beta: Any, skip: Any, noise: Any, others: Any, share: Any, slope: Any
    ) -> tuple[Any, ...]:
        given = {"skip": skip, "noise": noise, "others": others, "share": share}
        total = add_residual(acc, **{name: given[name] for name in residual})
        if variant is None:
            return (total,)
        if variant == "tanh":
            activated = ops.tanh(total)
        elif variant in ("leaky_relu", "elu"):
            activated = getattr(ops, variant)(total, slope)
        else:
            activated = ops.snake(total, alpha, beta if has_beta else None, logscale=variant == "logscale")
        return (total, activated) if keeps else (activated,)

    return trace(function)[0].to_json()


_EITHER = (False, True)
_RESIDUALS = ((), ("skip",), ("skip", "noise"), ("skip", "share"), ("skip", "share", "others"))
_KINDS = [
    *itertools.product((None, "tanh", "leaky_relu", "elu"), [False], _RESIDUALS, _EITHER),
    *itertools.product(("linear", "logscale"), _EITHER, _RESIDUALS, _EITHER),
]
_GRAPHS = {kind: _trace(*kind) for kind in _KINDS}
"""Every epilogue that `fuse` can need. They are traced ahead, since `torch.compile` cannot follow a trace."""
