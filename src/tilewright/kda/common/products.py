"""Folds the decays into a chunk's q and k, and takes their products, for both portable preparations.

Throughout, `i` is the later token of a pair and `j` the earlier. `tiles` is either pass's record of sizes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import LIFT, decay_over, lifted_log_decay, load_head_gates
from tilewright.kda.common.rows import is_live, load_rows
from tilewright.primitives.varlen import Span


class DecayedRows(NamedTuple):
    """Where the decayed operands go: a column of pointers to their rows, or for `decay` to its one row."""

    q: tl.tensor
    w: tl.tensor
    k: tl.tensor
    decay: tl.tensor


class RowFactors(NamedTuple):
    """What multiplies each row of those operands."""

    q: tl.tensor
    w: tl.tensor | float
    k: tl.tensor | float


class HeadDecays(NamedTuple):
    """The decays within a chunk, where one gate serves a whole head."""

    since_start: tl.tensor
    until_end: tl.tensor
    pairs: tl.tensor
    """The decay from token j to token i, and 1 wherever j is not the earlier."""
    whole: tl.tensor


@triton.jit
def decay_chunk(
    tokens: Tokens,
    chunk: Span,
    head: tl.tensor,
    targets: DecayedRows,
    factors: RowFactors,
    tiles: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the operands, and returns `q_i . k_j` for j <= i and `k_i . k_j` for j < i, decayed from j to i.

    Pairs are multiplied before their norms, so a repeated key's product with itself is exact.
    """
    OPERAND: tl.constexpr = targets.q.dtype.element_ty
    GATE: tl.constexpr = tl.float32 if tl.float32 == OPERAND else tl.float16
    SIZE: tl.constexpr = targets.q.shape[0]
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    live, key_head = is_live(chunk, i), head.to(tl.int32) // tokens.group.to(tl.int32)
    if tokens.gates.PER_HEAD:
        decays = sum_spans(load_head_gates(tokens.gates, chunk.batch, chunk.start + i, head, live))
    qk, kk = tl.zeros([SIZE, SIZE], tl.float32), tl.zeros([SIZE, SIZE], tl.float32)
    for first in range(0, tiles.KEY_TILE, tiles.KEY_SLICE):
        channel = first + tl.arange(0, tiles.KEY_SLICE)[None, :]
        q = load_rows(tokens.q, chunk, key_head, i, channel, tiles.K).to(tl.float32)
        k = load_rows(tokens.k, chunk, key_head, i, channel, tiles.K).to(tl.float32)
        if tokens.gates.PER_HEAD:
            qk = tl.dot(q.to(OPERAND), tl.trans(k.to(OPERAND)), qk, input_precision=tiles.PRECISION)
            kk = tl.dot(k.to(OPERAND), tl.trans(k.to(OPERAND)), kk, input_precision=tiles.PRECISION)
            since_start, until_end, whole = decays.since_start, decays.until_end, decays.whole
        else:
            g = load_rows(tokens.gates.g, chunk, head, i, channel, tiles.K)
            gates = lifted_log_decay(
                tokens.gates, g, head, channel, live & (channel < tiles.K), tiles.K, GATE
            )
            qk, kk = add_products(qk, kk, q, k, gates, OPERAND, tiles)
            since_start = decay_over(j <= i, gates, tiles.PRECISION)
            until_end = decay_over(j > i, gates, tiles.PRECISION)
            whole = tl.exp2(tl.sum(gates.to(tl.float32), 0, keep_dims=True) / LIFT)
        tl.store(targets.q + channel, q * factors.q * since_start)
        tl.store(targets.w + channel, k * factors.w * since_start)
        tl.store(targets.k + channel, k * factors.k * until_end)
        tl.store(targets.decay + channel, whole)
    if tokens.gates.PER_HEAD:
        qk, kk = tl.where(j <= i, qk * decays.pairs, 0.0), tl.where(j < i, kk * decays.pairs, 0.0)
    return qk, kk


@triton.jit
def sum_spans(gates: tl.tensor) -> HeadDecays:
    """The decays of a column of lifted gates. Each is a sum over its own span, and no difference of two."""
    i, j = tl.arange(0, gates.shape[0])[:, None], tl.arange(0, gates.shape[0])[None, :]
    gates *= 1 / LIFT
    return HeadDecays(
        tl.exp2(tl.sum(tl.where(j <= i, tl.trans(gates), 0.0), 1, keep_dims=True)),
        tl.exp2(tl.sum(tl.where(j > i, tl.trans(gates), 0.0), 1, keep_dims=True)),
        tl.exp2(tl.cumsum(tl.where(j < i, gates, 0.0), 0)),
        tl.exp2(tl.sum(gates)),
    )


@triton.jit
def add_products(
    qk: tl.tensor,
    kk: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    gates: tl.tensor,
    OPERAND: tl.constexpr,
    tiles: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds the products of some channels that each have a gate of their own.

    Halving the chunk again and again separates each pair exactly once. The two tokens meet at that
    border, so no exponent is ever positive.
    """
    i, j = tl.arange(0, qk.shape[0])[:, None], tl.arange(0, qk.shape[0])[None, :]
    qk += tl.where(i == j, tl.sum(q * k, 1, keep_dims=True), 0.0)
    for level in tl.range(levels_of(qk.shape[0]), loop_unroll_factor=tiles.UNROLLED_LEVELS):
        decay = decay_over(to_border(i, j, level), gates, tiles.PRECISION)
        queries, keys = (q * decay).to(OPERAND), (k * decay).to(OPERAND)
        here = separated(i, j, level) & is_late(i, level)
        qk = tl.where(here, tl.dot(queries, tl.trans(keys), qk, input_precision=tiles.PRECISION), qk)
        kk = tl.where(here, tl.dot(keys, tl.trans(keys), kk, input_precision=tiles.PRECISION), kk)
    return qk, kk


@triton.constexpr_function
def levels_of(tokens: int) -> int:
    """The halvings that take a chunk down to single tokens."""
    return tokens.bit_length() - 1


@triton.jit
def is_late(token: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether it comes after its border at this level."""
    return (token >> level) & 1 == 1


@triton.jit
def separated(one: tl.tensor, other: tl.tensor, level: tl.tensor) -> tl.tensor:
    return (one ^ other) >> level == 1


@triton.jit
def to_border(token: tl.tensor, gate: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Whether the gate of token `gate` acts between `token` and its border at this level."""
    return ((token ^ gate) >> level == 0) & (is_late(token, level) == (gate <= token))
