"""One program sums one chunk over its value channels: the gradients of v, of beta, and of its pairs."""

import triton
import triton.language as tl

from tilewright.kda.backward.activation_gradients import beta_derivative
from tilewright.kda.backward.arguments import Heads, rows_of_record
from tilewright.kda.backward.portable.padding import clear_padding
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, record_at
from tilewright.kda.common.gates import Betas
from tilewright.kda.common.rows import load_rows, store_rows
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Sequences


@triton.jit
def kda_backward_values(
    scratch: tl.tensor,
    sequences: Sequences,
    heads: Heads,
    tiles: BackwardTiles,
    betas: Betas,
    d_out: Strided,
    d_v: Strided,
    d_beta: Strided,
) -> None:
    """Computes the gradients of v, beta and the pairs, with a program for each chunk index and head."""
    OPERAND: tl.constexpr = scratch.dtype.element_ty
    chunk, head = rows_of_record(sequences, heads, tl.program_id(0), CHUNK)
    clear_padding(d_v, sequences, chunk.chunk_index, head, tiles.V, tiles.VALUE_SLICE)
    clear_padding(d_beta, sequences, chunk.chunk_index, head, 1, 1)
    if chunk.start < chunk.end:
        record = record_at(scratch, tl.program_id(0), tiles)
        i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        beta = tl.load(record.beta + i)
        d_qk, d_kk = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, tiles.PADDED_V, tiles.VALUE_SLICE):
            value = first + tl.arange(0, tiles.VALUE_SLICE)[None, :]
            do = load_rows(d_out, chunk, head, i, value, tiles.V).to(OPERAND)
            r = tl.load(record.r + i * tiles.PADDED_V + value)
            du = tl.load(record.du + i * tiles.PADDED_V + value)
            store_rows(d_v, chunk, head, i, value, tiles.V, du.to(tl.float32) * beta)
            d_qk = tl.dot(do, tl.trans(r), d_qk, input_precision=tiles.PRECISION)
            d_kk = tl.dot(du, tl.trans(r), d_kk, input_precision=tiles.PRECISION)

        slope = beta_derivative(betas, load_rows(betas.beta, chunk, head, i, 0, 1))
        store_rows(d_beta, chunk, head, i, 0, 1, diagonal(d_kk) * slope)
        written = tl.load(record.beta + j) * tl.load(record.k_factor + j)
        d_qk *= tl.load(record.q_factor + i) * written
        d_kk *= -beta * tl.load(record.k_factor + i) * written
        tl.store(record.d_own + i, diagonal(d_qk))
        tl.store(record.d_qk + i * CHUNK + j, mirrored(d_qk))
        tl.store(record.d_kk + i * CHUNK + j, mirrored(d_kk))


@triton.jit
def diagonal(square: tl.tensor) -> tl.tensor:
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.sum(tl.where(i == j, square, 0.0), 1, keep_dims=True)


@triton.jit
def mirrored(square: tl.tensor) -> tl.tensor:
    """The symmetric matrix with this lower triangle."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(j <= i, square, tl.trans(square))
