"""The first kernel: one program turns one chunk of one head into the scan's operands.

Throughout, `i` is the later token of a pair and `j` the earlier.
"""

import triton
import triton.language as tl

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
from tilewright.kda.common.segments import WorkspacePass, claim_block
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
    OPERAND: tl.constexpr = operands.q.dtype.element_ty
    i, key_head = tl.arange(0, CHUNK)[:, None], head // tokens.group.to(tl.int32)
    q_factor = inverse_norm(tokens.q, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE) * tokens.scale
    k_factor = inverse_norm(tokens.k, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE)
    targets = DecayedRows(operands.q, operands.w, operands.k, operands.decay)
    qk, kk = decay_chunk(tokens, chunk, head, key_head, targets, RowFactors(q_factor, 1.0, 1.0), tiles)
    tl.store(operands.qk, qk * q_factor)

    beta = load_beta(tokens.betas, chunk.batch, chunk.start + i, head, is_live(chunk, i))
    k_factor_j = tl.trans(k_factor)
    solve = invert(kk * (-beta * k_factor) * k_factor_j, tiles.PRECISION) * k_factor * tl.trans(beta)
    tl.store(operands.solve, solve)
    if tiles.SPLIT_SOLVE:
        tl.store(operands.solve_rest, solve - solve.to(OPERAND).to(tl.float32))

    # In float32 whatever the inputs: a solve in bf16 diverges on a repeated key with beta near 2.
    solve *= -k_factor_j
    tl.debug_barrier()  # other threads stored the keys
    for first in range(0, tiles.KEY_TILE, SLICE):
        keys = operands.w + first + tl.arange(0, SLICE)[None, :]
        tl.store(keys, tl.dot(solve, tl.load(keys).to(tl.float32), input_precision=tiles.PRECISION))


@triton.jit
def invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`(I - lower)^-1` for a strictly lower triangle, by doubling the inverted diagonal blocks."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, lower, 0.0))
    for level in range(1, levels_of(CHUNK)):
        corner = tl.where(separated(i, j, level), lower, 0.0)
        inverse += tl.dot(
            tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse
