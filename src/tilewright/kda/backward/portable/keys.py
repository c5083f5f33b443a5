"""One program makes the gradients of q, k and g for one chunk of one head.

Tiles are [channels, tokens], so they are the left operands of every product and stay in registers.

The usual gradient of a log decay is a suffix sum of `q dq - k dk`, in which the pairs that do not span the
gate must cancel. What rounding leaves of them is then multiplied by a rate of 200. Here each decayed operand
hands its gradient to just the gates that it spans, so every term has the gate's own decay as a factor.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.backward.activation_gradients import through_gate, without_part_along
from tilewright.kda.backward.arguments import Heads, TokenGradients, rows_of_record
from tilewright.kda.backward.portable.padding import clear_padding
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, Record, record_at
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import (
    LIFT,
    READY,
    lifted_log_decay,
    load_bias,
    load_log_rate,
    rate_of,
)
from tilewright.kda.common.products import is_late, levels_of, separated, to_border
from tilewright.kda.common.rows import is_live, load_rows, store_rows
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Sequences, Span


class Columns(NamedTuple):
    """q, k and the lifted log decays, or the gradients of q, k and the plain log decays."""

    q: tl.tensor
    k: tl.tensor
    g: tl.tensor


@triton.jit
def kda_backward_keys(
    scratch: tl.tensor,
    sequences: Sequences,
    heads: Heads,
    tiles: BackwardTiles,
    tokens: Tokens,
    d_out: Strided,
    targets: TokenGradients,
) -> None:
    """Computes the gradients of q, k and g, with a program for each chunk index and head."""
    chunk, head = rows_of_record(sequences, heads, tl.program_id(0), CHUNK)
    for n in tl.static_range(3):
        clear_padding(targets[n], sequences, chunk.chunk_index, head, tiles.K, tiles.KEY_TILE)
    if chunk.start < chunk.end:
        record = record_at(scratch, tl.program_id(0), tiles)
        key_head = head.to(tl.int32) // tokens.group.to(tl.int32)
        for first in tl.range(0, tiles.KEY_TILE, tiles.KEY_PART, num_stages=1, disable_licm=True):
            channel = first + tl.arange(0, tiles.KEY_PART)[:, None]
            differentiate_part(tokens, d_out, targets, record, chunk, head, key_head, channel, tiles)
        if tokens.NORMALIZE:
            tl.debug_barrier()  # other threads stored the rows
            through_norm(tokens.q, targets.q, chunk, head, key_head, tiles)
            through_norm(tokens.k, targets.k, chunk, head, key_head, tiles)


@triton.jit
def differentiate_part(
    tokens: Tokens,
    d_out: Strided,
    targets: TokenGradients,
    record: Record,
    chunk: Span,
    head: tl.tensor,
    key_head: tl.tensor,
    channel: tl.tensor,
    tiles: BackwardTiles,
) -> None:
    """Stores the gradients of some channels, holding the norms of q and k constant."""
    OPERAND: tl.constexpr = record.q.dtype.element_ty
    GATE: tl.constexpr = tl.float32 if tl.float32 == OPERAND else tl.float16
    token = tl.arange(0, CHUNK)[None, :]
    live = is_live(chunk, token) & (channel < tiles.K)
    q = load_rows(tokens.q, chunk, key_head, token, channel, tiles.K)
    k = load_rows(tokens.k, chunk, key_head, token, channel, tiles.K)
    g = load_rows(tokens.gates.g, chunk, head, token, channel, tiles.K)
    d_q, d_w, d_k, d_decay = meet_states(record, d_out, chunk, head, channel, tiles)

    x = Columns(widened(q), widened(k), lifted_log_decay(tokens.gates, g, head, channel, live, tiles.K, GATE))
    d = through_ends(x, d_q, d_w, d_k, d_decay, OPERAND, tiles.PRECISION)
    d = through_pairs(x, d, record, tiles)
    store_rows(targets.q, chunk, head, token, channel, tiles.K, d.q)
    store_rows(targets.k, chunk, head, token, channel, tiles.K, d.k)

    g = load_rows(tokens.gates.g, chunk, head, token, channel, tiles.K)  # again, to spare registers
    rate, bias = rate_of(load_log_rate(tokens.gates, head)), load_bias(tokens.gates, head, channel, tiles.K)
    d_g, d_rate = through_gate(tokens.gates, g, rate, bias, live, x.g, d.g)
    if tokens.gates.form != READY:
        shares = targets.parameters + (chunk.chunk_index * tokens.heads + head) * (2 * tiles.K) + channel
        tl.store(shares, tl.sum(d_rate, 1, keep_dims=True), channel < tiles.K)
        tl.store(shares + tiles.K, tl.sum(d_g, 1, keep_dims=True), channel < tiles.K)
    store_rows(targets.g, chunk, head, token, channel, tiles.K, d_g)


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
def widened(x: tl.tensor) -> tl.tensor:
    """Converts x to float32, in the layout of a product.

    After a plain cast, Triton holds it in two layouts.
    """
    if x.dtype == tl.float32:
        return x
    else:
        return tl.dot(x, (tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]).to(x.dtype))


@triton.jit
def meet_states(
    record: Record, d_out: Strided, chunk: Span, head: tl.tensor, channel: tl.tensor, tiles: BackwardTiles
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The gradients of the scan's q, w and k, each times its factor, and that of the chunk's log decay."""
    token = tl.arange(0, CHUNK)[None, :]
    q_factor, decay = tl.load(record.q_factor + token), tl.load(record.decay + channel)
    k_factor = tl.load(record.k_factor + token) * tl.load(record.beta + token)
    d_q = tl.zeros([tiles.KEY_PART, CHUNK], tl.float32)
    d_w, d_k, d_decay = d_q, d_q, tl.zeros([tiles.KEY_PART, tiles.VALUE_SLICE], tl.float32)
    for first in range(0, tiles.PADDED_V, tiles.VALUE_SLICE):
        value = first + tl.arange(0, tiles.VALUE_SLICE)
        state = tl.load(record.state + value[None, :] * tiles.KEY_TILE + channel)
        d_state = tl.load(record.d_state + value[None, :] * tiles.KEY_TILE + channel)
        do = load_rows(d_out, chunk, head, token, value[:, None], tiles.V).to(state.dtype)
        r = tl.load(record.r + token * tiles.PADDED_V + value[:, None])
        du = tl.load(record.du + token * tiles.PADDED_V + value[:, None])
        d_q = tl.dot(state, do, d_q, input_precision=tiles.PRECISION)
        d_w = tl.dot(state, du, d_w, input_precision=tiles.PRECISION)
        d_k = tl.dot(d_state, r, d_k, input_precision=tiles.PRECISION)
        d_decay += state.to(tl.float32) * d_state.to(tl.float32)
    return d_q * q_factor, d_w * k_factor, d_k * k_factor, tl.sum(d_decay, 1, keep_dims=True) * decay


@triton.jit
def through_ends(
    x: Columns,
    d_q: tl.tensor,
    d_w: tl.tensor,
    d_k: tl.tensor,
    d_g: tl.tensor,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Columns:
    """The gradients that come through the operands which are decayed to the chunk's start or end."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    since_start = decay_over(x.g, row <= column, PRECISION)
    d_q, d_w = d_q * since_start, d_w * since_start
    d_g = spread(x.q * d_q - x.k * d_w, column <= row, d_g.broadcast_to(d_q.shape), OPERAND, PRECISION)
    d_k *= decay_over(x.g, row > column, PRECISION)
    return Columns(d_q, d_k - d_w, spread(x.k * d_k, column > row, d_g, OPERAND, PRECISION))


@triton.jit
def through_pairs(x: Columns, d: Columns, record: Record, tiles: BackwardTiles) -> Columns:
    """Adds those that come through the pairs, border by border."""
    OPERAND: tl.constexpr = record.q.dtype.element_ty
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    d_qk, d_kk = tl.load(record.d_qk + row * CHUNK + column), tl.load(record.d_kk + row * CHUNK + column)
    d_own = tl.load(record.d_own + column)
    d_q, d_k, d_g = d.q + d_own * x.k, d.k + d_own * x.q, d.g
    for level in range(levels_of(CHUNK)):
        decay = decay_over(x.g, to_border(column, row, level), tiles.PRECISION)
        late, here = is_late(column, level), separated(row, column, level)
        # Across a border, only a late q meets an early k. So one product serves both.
        mixed = tl.where(late, x.q, x.k)
        d_mixed = decay * exchange(mixed * decay, here, d_qk, tiles.PRECISION)
        d_keys = decay * exchange(x.k * decay, here, d_kk, tiles.PRECISION)
        d_q = tl.where(late, d_q + d_mixed, d_q)
        d_k = tl.where(late, d_k, d_k + d_mixed) + d_keys
        d_g = spread(
            mixed * d_mixed + x.k * d_keys, to_border(row, column, level), d_g, OPERAND, tiles.PRECISION
        )
    return Columns(d_q, d_k, d_g)


@triton.jit
def decay_over(gates: tl.tensor, span: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The decay over the tokens that each column of `span` selects."""
    return tl.exp2(tl.dot(gates, tl.where(span, 1 / LIFT, 0.0).to(gates.dtype), input_precision=PRECISION))


@triton.jit
def spread(
    d_exponent: tl.tensor, span: tl.tensor, d_g: tl.tensor, OPERAND: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Adds the gradient of each token's exponent to the gates that its row of `span` selects."""
    return tl.dot(
        d_exponent.to(OPERAND), tl.where(span, 1.0, 0.0).to(OPERAND), d_g, input_precision=PRECISION
    )


@triton.jit
def exchange(operand: tl.tensor, pairs: tl.tensor, d_pairs: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The gradient of each token's operand: its partners' operands, weighted by their pairs' gradients."""
    weights = tl.where(pairs, d_pairs, tl.zeros_like(d_pairs))
    return tl.dot(operand.to(d_pairs.dtype), weights, input_precision=PRECISION)
