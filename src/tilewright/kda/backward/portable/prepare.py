"""One program turns one chunk of one head into the operands of both scans.

Throughout, `i` is the later token of a pair and `j` the earlier.
"""

import triton
import triton.language as tl

from tilewright.kda.backward.portable.chunks import own_chunk
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, Heads, Record, record_at
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import load_beta
from tilewright.kda.common.products import (
    DecayedRows,
    RowFactors,
    decay_chunk,
    inverse_norm,
    levels_of,
    separated,
)
from tilewright.kda.common.rows import is_live
from tilewright.primitives.varlen import Sequences, Span


@triton.jit
def kda_backward_prepare(
    scratch: tl.tensor, sequences: Sequences, heads: Heads, tiles: BackwardTiles, tokens: Tokens
) -> None:
    """Computes both scans' operands, with a program for each chunk index and head."""
    chunk, head = own_chunk(sequences, heads)
    if chunk.start < chunk.end:
        prepare_chunk(tokens, chunk, head, record_at(scratch, tl.program_id(0), tiles), tiles)


@triton.jit
def prepare_chunk(tokens: Tokens, chunk: Span, head: tl.tensor, record: Record, tiles: BackwardTiles) -> None:
    OPERAND: tl.constexpr = record.q.dtype.element_ty
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    key_head, row = head.to(tl.int32) // tokens.group.to(tl.int32), i * tiles.KEY_TILE
    beta = load_beta(tokens.betas, chunk.batch, chunk.start + i, head, is_live(chunk, i))
    q_factor = inverse_norm(tokens.q, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE) * tokens.scale
    k_factor = inverse_norm(tokens.k, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE)
    targets = DecayedRows(record.q + row, record.w + row, record.k + row, record.decay)
    qk, kk = decay_chunk(
        tokens, chunk, head, key_head, targets, RowFactors(q_factor, -k_factor, k_factor), tiles
    )

    tl.store(record.beta + i, beta)
    tl.store(record.q_factor + i, q_factor)
    tl.store(record.k_factor + i, k_factor)
    tl.store(record.qk + i * CHUNK + j, qk * q_factor * tl.trans(k_factor))
    solve = resolve(kk * -k_factor * tl.trans(k_factor), beta, tiles.PRECISION)
    tl.store(record.solve + i * CHUNK + j, solve)
    if tiles.SPLIT_SOLVE:
        tl.store(record.solve_rest + i * CHUNK + j, solve - solve.to(OPERAND).to(tl.float32))


@triton.jit
def resolve(lower: tl.tensor, beta: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`lower (I - beta lower)^-1` for a strictly lower triangle, by doubling the diagonal blocks.

    Both `(I - lower beta)^-1` and `(I - beta lower)^-1` follow from it without a division by beta.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    solve, beta_j = tl.where(separated(i, j, 0), lower, 0.0), tl.trans(beta)
    for level in range(1, levels_of(CHUNK)):
        corner = tl.where(separated(i, j, level), lower, 0.0)
        corner = tl.dot(solve * beta_j, corner, corner, input_precision=PRECISION)
        solve = tl.dot(corner, solve * beta, solve + corner, input_precision=PRECISION)
    return solve
