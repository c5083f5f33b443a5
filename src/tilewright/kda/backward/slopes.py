"""The derivatives of the fused activations, each with a small relative error far into its tails."""

import triton
import triton.language as tl

from tilewright.kda.stages.gates import LOG2_E, SOFTPLUS, Gates


@triton.jit
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    tail = tl.exp2(tl.abs(x) * -LOG2_E)
    return tail / ((1 + tail) * (1 + tail))


@triton.jit
def through_gate(
    gates: Gates,
    g: tl.tensor,
    log_decay: tl.tensor,
    d_log_decay: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of a raw gate `g`, which is also its share of `dt_bias`'s, and its share of `A_log`'s."""
    x, rate = g.to(tl.float32), 1.0
    if gates.A_log is not None:
        rate = tl.exp(tl.load(gates.A_log + head).to(tl.float32))
    if gates.dt_bias is not None:
        x += tl.load(gates.dt_bias + head * K + channel, mask=channel < K, other=0.0).to(tl.float32)
    if gates.form == SOFTPLUS:
        return d_log_decay * -rate / (1 + tl.exp2(x * -LOG2_E)), d_log_decay * log_decay
    else:
        d_g = d_log_decay * (gates.lower_bound * rate) * sigmoid_slope(rate * x)
        return d_g, d_g * x


@triton.jit
def through_norm(unit: tl.tensor, d_unit: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The gradient of the columns that `factor` turned into `unit`."""
    return (d_unit - unit * tl.sum(unit * d_unit, 0, keep_dims=True)) * factor
