"""The first kernel: one program turns one chunk of one head into the scan's operands.

Throughout, `i` is the later token of a pair and `j` the earlier.
"""

import triton
import triton.language as tl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.products import DecayedRows, RowFactors, decay_chunk
from tilewright.kda.common.segments import WorkspacePass, claim_block
from tilewright.kda.common.solve import find_factors, resolve, store_solve
from tilewright.kda.prefill.portable import plan
from tilewright.kda.prefill.portable.operands import OperandPointers, PrefillTiles, operands_at
from tilewright.primitives.varlen import Sequences, Span

CHUNK = tl.constexpr(plan.CHUNK)


@triton.jit
def kda_portable_prepare(
    scratch: tl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    pass_: WorkspacePass,
    out: tl.tensor,
    tiles: PrefillTiles,
) -> None:
    """Turns a chunk into the scan's operands, with a program for each chunk index and value head."""
    index, heads = tl.program_id(0), tokens.heads.to(tl.int32)
    chunk_index, head = pass_.first + index // heads, index % heads
    row, channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, tiles.PADDED_V)[None, :]
    pitch = tokens.heads.to(tl.int64) * tiles.V
    chunk = claim_block(sequences, out + head * tiles.V, pitch, chunk_index, row, channel, tiles.V)
    if chunk.start < chunk.end:
        prepare_chunk(tokens, chunk, head, operands_at(scratch, index, tiles.KEY_TILE), tiles)


@triton.jit
def prepare_chunk(
    tokens: Tokens, chunk: Span, head: tl.tensor, operands: OperandPointers, tiles: PrefillTiles
) -> None:
    """Keys stay as they came, exact in their own dtype, and their norms go into the small matrices."""
    SLICE: tl.constexpr = tiles.KEY_SLICE
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    factors = find_factors(tokens, chunk, head, i, tiles, operands.q.dtype.element_ty)
    targets = DecayedRows(operands.q, operands.w, operands.k, operands.decay)
    qk, kk = decay_chunk(tokens, chunk, head, targets, RowFactors(factors.q, 1.0, 1.0), tiles)
    tl.store(operands.qk, qk * factors.q)
    inverse = tl.where(i == j, 1.0, factors.beta * resolve(kk, factors, tiles.PRECISION))
    solve = inverse * factors.k * tl.trans(factors.beta)
    store_solve(operands.solve, operands.solve_rest, solve, tiles.SPLIT_SOLVE)

    # In float32 whatever the inputs: a solve in bf16 diverges on a repeated key with beta near 2.
    solve *= -tl.trans(factors.k)
    tl.debug_barrier()  # other threads stored the keys
    for first in range(0, tiles.KEY_TILE, SLICE):
        keys = operands.w + first + tl.arange(0, SLICE)[None, :]
        tl.store(keys, tl.dot(solve, tl.load(keys).to(tl.float32), input_precision=tiles.PRECISION))
