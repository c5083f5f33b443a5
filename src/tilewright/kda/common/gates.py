"""The activations of the decay gate and of beta, and the constants of a token's arithmetic."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.problem import NORM_EPSILON, Gate
from tilewright.primitives.strided import Strided, element

READY = tl.constexpr(Gate.READY.value)
SOFTPLUS = tl.constexpr(Gate.SOFTPLUS.value)
EPSILON = tl.constexpr(NORM_EPSILON)
LOG2_E = tl.constexpr(1.4426950408889634)

FLOOR = tl.constexpr(-23.0)
"""log2 of the strongest decay of one token: float32's epsilon. It is never applied to a sum of gates."""
LIFT = tl.constexpr(1024.0)
"""Log decays are scaled by this, which keeps slow ones out of float16's subnormals."""


class Gates(NamedTuple):
    g: Strided
    A_log: tl.tensor | None
    dt_bias: tl.tensor | None
    lower_bound: float
    form: tl.constexpr
    PER_HEAD: tl.constexpr


class Betas(NamedTuple):
    beta: Strided
    ceiling: tl.constexpr


@triton.jit
def lifted_log_decay(
    gates: Gates,
    g: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`LIFT * log2(decay)`, floored, in float16 or float32. Where `live` is false, g and the result are 0."""
    return activate_gates(
        gates, g, rate_of(load_log_rate(gates, head)), load_bias(gates, head, channel, K), live, DTYPE
    )


@triton.jit
def load_head_gates(
    gates: Gates, batch: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """`lifted_log_decay` of some tokens, in float32, where one gate serves a whole head."""
    g = tl.load(element(gates.g, batch, token, head, 0), live, 0.0)
    return lifted_log_decay(gates, g, head, 0, live, 1, tl.float32)


@triton.jit
def load_log_rate(gates: Gates, head: tl.tensor) -> tl.tensor:
    if gates.form == READY or gates.A_log is None:
        return 0.0
    else:
        return tl.load(gates.A_log + head)


@triton.jit
def rate_of(log_rate: tl.tensor) -> tl.tensor:
    return tl.exp(tl.cast(log_rate, tl.float32))


@triton.jit
def load_bias(gates: Gates, head: tl.tensor, channel: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if gates.form == READY or gates.dt_bias is None:
        return 0.0
    else:
        return tl.load(gates.dt_bias + head * K + channel, mask=channel < K, other=0.0)


@triton.jit
def activate_gates(
    gates: Gates, g: tl.tensor, rate: tl.tensor, bias: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """`lifted_log_decay`, once the parameters are loaded."""
    x, bias = g.to(tl.float32), tl.cast(bias, tl.float32)
    if gates.form == READY:
        lifted = x * (LOG2_E * LIFT)
    else:
        if gates.form == SOFTPLUS:
            lifted = softplus_base2(x * LOG2_E + bias * LOG2_E, tl.float32 == DTYPE) * (-rate * LIFT)
        else:
            # A sigmoid times the bound, as the square of an inverse root, which needs no division.
            slope, inverse = -rate * LOG2_E, tl.minimum(1 / (tl.abs(gates.lower_bound) * LOG2_E * LIFT), 1e30)
            root = tl.rsqrt(tl.exp2(x * slope + bias * slope) * inverse + inverse)
            lifted = root * -1.0 * root
    floor = tl.where(live, FLOOR * LIFT, 0.0).to(DTYPE)
    return tl.maximum(lifted.to(DTYPE), floor, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def softplus_base2(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """`log2(1 + 2^x)`, with a small *relative* error: a large rate multiplies the smallest values.

    The polynomials fit `log2(1 + e) / e` on [0, 1], to 2.3e-7 if precise and else to 6.6e-5.
    """
    e = tl.exp2(tl.abs(x) * -1.0)  # Triton's unary minus is `0 - x`, which costs an instruction
    if PRECISE:
        p = ((-0.0120270082 * e + 0.0625708514) * e - 0.153903594) * e + 0.255003396
        p = (((p * e - 0.353034223) * e + 0.480001754) * e - 0.721306058) * e + 1.44269472
    else:
        p = (((0.0583769232 * e - 0.224511316) * e + 0.440214785) * e - 0.716633097) * e + 1.44260105
    return tl.maximum(x, 0.0) + e * p


@triton.jit
def load_beta(
    betas: Betas, batch: tl.tensor, token: tl.tensor, head: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Beta of each token, and 0 where `live` is false."""
    return activate_betas(betas, tl.load(element(betas.beta, batch, token, head, 0), mask=live), live)


@triton.jit
def activate_betas(betas: Betas, raw: tl.tensor, live: tl.tensor) -> tl.tensor:
    beta = raw.to(tl.float32)
    if betas.ceiling != 0:
        beta = betas.ceiling / (1 + tl.exp(-beta))
    return tl.where(live, beta, 0.0)


@triton.jit
def decay_over(span: tl.tensor, gates: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The decay over the tokens that each row of `span` selects. No prefix is subtracted from another."""
    weights = tl.where(span, 1 / LIFT, 0.0).to(gates.dtype)
    return tl.exp2(tl.dot(weights, gates, input_precision=PRECISION))
