"""A transposed convolution with twice as many taps as its stride, from the weight as PyTorch keeps it.

That weight is a matrix of [input channels, output channels and taps], so a plain product gives each input
sample's *frame* of outputs. The second half of a frame then overlaps the first half of the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.conv.common.pack import nudge_for_tf32
from tilewright.conv.common.work import split
from tilewright.epilogues.store import EpilogueArguments, finish_tile
from tilewright.primitives.matrices import Matrix, pointers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


class Frames(NamedTuple):
    length: tl.int64
    in_channels: tl.int64
    left: tl.int64
    """The outputs that are cropped at the start."""
    row_tiles: tl.int64
    """Each repeats the last frame of the one before it."""
    column_tiles: tl.int64


@triton.jit
def conv_overlap_add(
    x: Matrix,
    weight: tl.tensor,
    scales: tl.tensor,
    work: Frames,
    epilogue: EpilogueArguments,
    STRIDE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
    NORMED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_M` frames and `BLOCK_N` of the weight's columns.

    The weight is the left operand, since that one may come from registers, scaled and in any order.
    """
    pdl_launch_dependents(PDL)
    index, column_tile = split(tl.program_id(0), work.column_tiles)
    batch, row_tile = split(index, work.row_tiles)
    first = work.left.to(tl.int32) // STRIDE - 1 + row_tile * (BLOCK_M - 1)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    t, acc = first + tl.arange(0, BLOCK_M)[None, :], tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    pdl_wait(PDL)
    for k_tile in range(work.in_channels.to(tl.int32) // BLOCK_K):
        c = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
        a = tl.load(weight + c[None, :] * (work.column_tiles * BLOCK_N) + column)
        b = tl.load(pointers(x, t, c[:, None], batch), (t >= 0) & (t < work.length.to(tl.int32)), 0.0)
        if NORMED:
            a = (a * tl.load(scales + c)[None, :]).to(a.dtype)
        if WIDEN:
            a, b = a.to(tl.float32), b.to(tl.float32)
        if PRECISION == "tf32":
            a, b = nudge_for_tf32(a), nudge_for_tf32(b)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    CHANNELS: tl.constexpr = BLOCK_N // (2 * STRIDE)
    halves = acc.reshape(CHANNELS, 2, STRIDE, BLOCK_M).permute(3, 2, 0, 1)
    early, late = halves.reshape(BLOCK_M * STRIDE, CHANNELS, 2).split()
    own = tl.arange(0, BLOCK_M * STRIDE)[:, None]
    sums = early + tl.gather(late, tl.maximum(own - STRIDE, 0).broadcast_to(late.shape), 0)
    row = first * STRIDE + own - work.left.to(tl.int32)
    row = tl.where((own >= STRIDE) & (row >= 0), row, epilogue.rows)
    finish_tile(epilogue, sums, batch, row, column_tile * CHANNELS + tl.arange(0, CHANNELS)[None, :])
