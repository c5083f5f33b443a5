"""The derivatives of the fused activations, each with a small relative error far into its tails."""

import triton
import triton.language as tl

from tilewright.kda.common.gates import EPSILON, FLOOR, LIFT, LOG2_E, READY, SOFTPLUS, Betas, Gates


@triton.jit
def sigmoid_derivative(x: tl.tensor) -> tl.tensor:
    tail = tl.exp2(tl.abs(x) * -LOG2_E)
    return tail * reciprocal((1 + tail) * (1 + tail))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """`1 / x` for x from 1 up. A division would take four times the instructions."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def beta_derivative(betas: Betas, raw: tl.tensor) -> tl.tensor:
    if betas.ceiling == 0:
        return 1.0
    else:
        return betas.ceiling * sigmoid_derivative(raw.to(tl.float32))


@triton.jit
def through_gate(
    gates: Gates,
    g: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    lifted: tl.tensor,
    d_log_decay: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of a raw gate `g`, which is also its share of `dt_bias`'s, and its share of `A_log`'s.

    `lifted` is what `activate_gates` made of the arguments before it. At the floor, both results are 0.
    """
    lifted = lifted.to(tl.float32)
    d_log_decay = tl.where(~live | (lifted <= FLOOR * LIFT), 0.0, d_log_decay)
    x, bias = g.to(tl.float32), tl.cast(bias, tl.float32)
    if gates.form == READY:
        return d_log_decay, d_log_decay
    elif gates.form == SOFTPLUS:
        slope = reciprocal(1 + tl.exp2((x * LOG2_E + bias * LOG2_E) * -1.0)) * -rate
        return d_log_decay * slope, d_log_decay * lifted * (1 / (LIFT * LOG2_E))
    else:
        d_g = d_log_decay * (gates.lower_bound * rate) * sigmoid_derivative(rate * (x + bias))
        return d_g, d_g * (x + bias)


@triton.jit
def without_part_along(x: tl.tensor, d_x: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """`CHANNELS` is the axis of the channels."""
    along = tl.sum(x * d_x, CHANNELS, keep_dims=True) / (tl.sum(x * x, CHANNELS, keep_dims=True) + EPSILON)
    return d_x - x * along
