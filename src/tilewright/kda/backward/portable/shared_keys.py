"""`keys` for a gate for each head: one program serves all the value heads that share a head of q and k.

Tiles are [channels, tokens]. As in `keys`, each decay hands its gradient to just the gates that it spans, so
nothing has to cancel.
"""

import triton
import triton.language as tl

from tilewright.kda.backward.activation_gradients import through_gate, without_part_along
from tilewright.kda.backward.arguments import Heads, TokenGradients, rows_of_record
from tilewright.kda.backward.portable.keys import exchange, meet_states, widened
from tilewright.kda.backward.portable.padding import clear_padding
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, record_at
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import (
    READY,
    load_bias,
    load_head_gates,
    load_log_rate,
    rate_of,
)
from tilewright.kda.common.products import sum_spans
from tilewright.kda.common.rows import is_live, load_rows, store_rows
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Sequences, Span


@triton.jit
def kda_backward_shared_keys(
    scratch: tl.tensor,
    sequences: Sequences,
    heads: Heads,
    tiles: BackwardTiles,
    tokens: Tokens,
    d_out: Strided,
    targets: TokenGradients,
) -> None:
    """Computes the gradients of q, k and g, with a program for each chunk index and head of q and k."""
    group = tokens.group.to(tl.int32)
    key_heads = Heads(heads.first // group, heads.size // group)
    chunk, key_head = rows_of_record(sequences, key_heads, tl.program_id(0), CHUNK)
    clear_padding(targets.q, sequences, chunk.chunk_index, key_head, tiles.K, tiles.KEY_TILE)
    clear_padding(targets.k, sequences, chunk.chunk_index, key_head, tiles.K, tiles.KEY_TILE)
    for member in range(group):
        clear_padding(targets.g, sequences, chunk.chunk_index, key_head * group + member, 1, 1)
    if chunk.start < chunk.end:
        differentiate_group(scratch, tokens, d_out, targets, chunk, key_head, tiles)


@triton.jit
def differentiate_group(
    scratch: tl.tensor,
    tokens: Tokens,
    d_out: Strided,
    targets: TokenGradients,
    chunk: Span,
    key_head: tl.tensor,
    tiles: BackwardTiles,
) -> None:
    """The pairs' gradients are summed over the value heads first, and then meet q and k once."""
    OPERAND: tl.constexpr = scratch.dtype.element_ty
    group, channel = tokens.group.to(tl.int32), tl.arange(0, tiles.KEY_TILE)[:, None]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    raw_q = load_rows(tokens.q, chunk, key_head, j, channel, tiles.K)
    raw_k = load_rows(tokens.k, chunk, key_head, j, channel, tiles.K)
    qk = tl.dot(tl.trans(raw_q.to(OPERAND)), raw_k.to(OPERAND), input_precision=tiles.PRECISION)
    kk = tl.dot(tl.trans(raw_k.to(OPERAND)), raw_k.to(OPERAND), input_precision=tiles.PRECISION)
    q, k = widened(raw_q), widened(raw_k)

    d_q, d_k = tl.zeros_like(q), tl.zeros_like(k)
    d_qk, d_kk, d_own = tl.zeros_like(qk), tl.zeros_like(kk), tl.zeros([1, CHUNK], tl.float32)
    for member in tl.range(group, num_stages=1, disable_licm=True):
        head, record = key_head * group + member, record_at(scratch, tl.program_id(0) * group + member, tiles)
        gates = load_head_gates(tokens.gates, chunk.batch, chunk.start + i, head, is_live(chunk, i))
        decays = sum_spans(gates)
        own_qk = tl.where(j < i, tl.load(record.d_qk + i * CHUNK + j) * decays.pairs, 0.0)
        own_kk = tl.where(j < i, tl.load(record.d_kk + i * CHUNK + j) * decays.pairs, 0.0)
        d_qk, d_kk, d_own = d_qk + own_qk, d_kk + own_kk, d_own + tl.load(record.d_own + j)
        # Row i becomes the sum over the pairs that end at token i or later.
        spanning = tl.cumsum(own_qk * qk + own_kk * kk, 0, reverse=True)

        read, recalled, written, d_whole = meet_states(record, d_out, chunk, head, channel, tiles)
        read, recalled = read * tl.trans(decays.since_start), recalled * tl.trans(decays.since_start)
        written *= tl.trans(decays.until_end)
        d_q, d_k = d_q + read, d_k + written - recalled
        d_since = tl.sum(q * read - k * recalled, 0, keep_dims=True)
        d_until = tl.sum(k * written, 0, keep_dims=True)
        d_g = tl.sum(tl.where(j < i, spanning + d_until, d_since), 1, keep_dims=True) + tl.sum(d_whole)
        store_gate_gradients(tokens, targets, chunk, head, gates, d_g)

    d_qk, d_kk = (d_qk + tl.trans(d_qk)).to(OPERAND), (d_kk + tl.trans(d_kk)).to(OPERAND)
    d_q += d_own * k + exchange(k, i < j, d_qk, tiles.PRECISION)
    d_k += d_own * q + exchange(q, i > j, d_qk, tiles.PRECISION) + exchange(k, i != j, d_kk, tiles.PRECISION)
    if tokens.NORMALIZE:
        d_q, d_k = without_part_along(q, d_q, 0), without_part_along(k, d_k, 0)
    store_rows(targets.q, chunk, key_head, j, channel, tiles.K, d_q)
    store_rows(targets.k, chunk, key_head, j, channel, tiles.K, d_k)


@triton.jit
def store_gate_gradients(
    tokens: Tokens, targets: TokenGradients, chunk: Span, head: tl.tensor, gates: tl.tensor, d_g: tl.tensor
) -> None:
    """Takes the gradient of a column of log decays back through the floor and the activation."""
    token = tl.arange(0, CHUNK)[:, None]
    g = load_rows(tokens.gates.g, chunk, head, token, 0, 1)
    rate, bias = rate_of(load_log_rate(tokens.gates, head)), load_bias(tokens.gates, head, 0, 1)
    d_g, d_rate = through_gate(tokens.gates, g, rate, bias, is_live(chunk, token), gates, d_g)
    if tokens.gates.form != READY:
        shares = targets.parameters + (chunk.chunk_index * tokens.heads + head) * 2
        tl.store(shares, tl.sum(d_rate))
        tl.store(shares + 1, tl.sum(d_g))
    store_rows(targets.g, chunk, head, token, 0, 1, d_g)
