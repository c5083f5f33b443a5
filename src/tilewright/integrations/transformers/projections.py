"""What each kind of layer computes from its input before the convolution, as raw as the kernels take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.kda.problem import KdaOptions
from tilewright.runtime.compat import is_unhooked

READY_GATE = KdaOptions(use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True)
RAW_GATE = READY_GATE._replace(use_gate_in_kernel=True)


class Projected(NamedTuple):
    parts: Sequence[Sequence[Tensor]]
    """The convolution's inputs, in the order of its channels. Those in one group have one shape."""
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    options: KdaOptions = RAW_GATE
    output_gate: Tensor | None = None
    """It is None where the layer has projections for it alone, which then run last."""


def in_turn(parent: Any, names: Sequence[str], x: Tensor) -> Tensor:
    for name in names:
        x = getattr(parent, name)(x)
    return x


@dataclass(frozen=True, kw_only=True)
class Kda:
    """The projections of a KDA layer, which keeps its gate's parameters in a `forget_gate`."""

    forget_gate: str
    """That member's class."""
    decay_projections: tuple[str, ...] = ("f_a_proj", "f_b_proj")
    """Its children that make the decay gate's input, in turn."""
    lower_bound: Callable[[Any], float | None] = lambda forget_gate: None

    def __call__(self, layer: Any, x: Tensor) -> Projected:
        parts = [[layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)]]
        forget_gate, beta, shape = layer.forget_gate, layer.b_proj(x), (*x.shape[:2], -1, layer.head_dim)
        if type(forget_gate).__name__ != self.forget_gate or not is_unhooked(forget_gate):
            return Projected(parts, forget_gate(x).reshape(shape), beta, None, None, READY_GATE)
        g, bound = in_turn(forget_gate, self.decay_projections, x), self.lower_bound(forget_gate)
        options = RAW_GATE if bound is None else RAW_GATE._replace(lower_bound=float(bound))
        return Projected(parts, g.reshape(shape), beta, forget_gate.A_log, forget_gate.dt_bias, options)


def qwen3_5(layer: Any, x: Tensor) -> Projected:
    parts = [[layer.in_proj_qkv(x)]]
    return Projected(parts, layer.in_proj_a(x), layer.in_proj_b(x), layer.A_log, layer.dt_bias)


def qwen3_next(layer: Any, x: Tensor) -> Projected:
    """Its two projections interleave their results head by head, so each result is copied once."""
    heads, widths = layer.num_k_heads, [layer.head_k_dim] * 2 + [layer.value_dim // layer.num_k_heads] * 2
    q, k, v, z = (y.flatten(2) for y in layer.in_proj_qkvz(x).unflatten(2, (heads, -1)).split(widths, 3))
    beta, g = (y.flatten(2) for y in layer.in_proj_ba(x).unflatten(2, (heads, -1)).chunk(2, 3))
    return Projected([[q, k], [v]], g, beta, layer.A_log, layer.dt_bias, output_gate=z)


def olmo(layer: Any, x: Tensor) -> Projected:
    parts = [[layer.q_proj(x), layer.k_proj(x)], [layer.v_proj(x)]]
    options = RAW_GATE._replace(allow_neg_eigval=bool(layer.allow_neg_eigval))
    return Projected(parts, layer.a_proj(x), layer.b_proj(x), layer.A_log, layer.dt_bias, options)
