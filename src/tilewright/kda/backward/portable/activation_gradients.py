"""The derivatives of the fused activations, each with a small relative error far into its tails."""

import triton
import triton.language as tl

from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles
from tilewright.kda.common.gates import EPSILON, LOG2_E, SOFTPLUS, Gates
from tilewright.kda.common.rows import load_rows, store_rows
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Span


@triton.jit
def sigmoid_derivative(x: tl.tensor) -> tl.tensor:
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
        d_g = d_log_decay * (gates.lower_bound * rate) * sigmoid_derivative(rate * x)
        return d_g, d_g * x


@triton.jit
def through_norm(
    x: Strided, d_x: Strided, chunk: Span, head: tl.tensor, key_head: tl.tensor, tiles: BackwardTiles
) -> None:
    """Takes out of a stored gradient its part along `x`, which the norm undoes."""
    token, channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, tiles.KEY_TILE)[None, :]
    rows = load_rows(x, chunk, key_head, token, channel, tiles.K).to(tl.float32)
    d_rows = load_rows(d_x, chunk, head, token, channel, tiles.K).to(tl.float32)
    store_rows(d_x, chunk, head, token, channel, tiles.K, without_part_along(rows, d_rows, 1))


@triton.jit
def without_part_along(x: tl.tensor, d_x: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """`CHANNELS` is the axis of the channels."""
    along = tl.sum(x * d_x, CHANNELS, keep_dims=True) / (tl.sum(x * x, CHANNELS, keep_dims=True) + EPSILON)
    return d_x - x * along
