"""One program turns one chunk of one head into the operands of both scans.

Throughout, `i` is the later token of a pair and `j` the earlier.
"""

import triton
import triton.language as tl

from tilewright.kda.backward.arguments import Heads, rows_of_record
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, Record, record_at
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.products import DecayedRows, RowFactors, decay_chunk
from tilewright.kda.common.solve import find_factors, resolve, store_solve
from tilewright.primitives.varlen import Sequences, Span


@triton.jit
def kda_backward_prepare(
    scratch: tl.tensor, sequences: Sequences, heads: Heads, tiles: BackwardTiles, tokens: Tokens
) -> None:
    """Computes both scans' operands, with a program for each chunk index and head."""
    chunk, head = rows_of_record(sequences, heads, tl.program_id(0), CHUNK)
    if chunk.start < chunk.end:
        prepare_chunk(tokens, chunk, head, record_at(scratch, tl.program_id(0), tiles), tiles)


@triton.jit
def prepare_chunk(tokens: Tokens, chunk: Span, head: tl.tensor, record: Record, tiles: BackwardTiles) -> None:
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    row, cell = i * tiles.KEY_TILE, i * CHUNK + j
    factors = find_factors(tokens, chunk, head, i, tiles, record.q.dtype.element_ty)
    targets = DecayedRows(record.q + row, record.w + row, record.k + row, record.decay)
    qk, kk = decay_chunk(tokens, chunk, head, targets, RowFactors(factors.q, -factors.k, factors.k), tiles)
    tl.store(record.beta + i, factors.beta)
    tl.store(record.q_factor + i, factors.q)
    tl.store(record.k_factor + i, factors.k)
    tl.store(record.qk + cell, qk * factors.q * tl.trans(factors.k))
    solve = resolve(kk, factors, tiles.PRECISION)
    store_solve(record.solve + cell, record.solve_rest + cell, solve, tiles.SPLIT_SOLVE)
