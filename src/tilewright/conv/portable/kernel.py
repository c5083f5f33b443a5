"""One program computes one tile of the output."""

import triton
import triton.language as tl

from tilewright.conv.common.pack import Unpacked, normalise, nudge_for_tf32
from tilewright.conv.common.work import ConvWork, packed_matrix, split, tile_at
from tilewright.epilogues.store import EpilogueArguments, finish_tile
from tilewright.primitives.matrices import Matrix, pointers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def conv_portable(
    x: Matrix,
    length: tl.tensor,
    weight: "tl.tensor | Unpacked",
    work: ConvWork,
    epilogue: EpilogueArguments,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INPUTS_FIRST: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes a convolution and its epilogue as an implicit GEMM, with a program for each tile."""
    pdl_launch_dependents(PDL)
    tile = tile_at(work, tl.program_id(0))
    row = tile.row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile.channel_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    size_k, width = work.k_tiles * BLOCK_K, work.channel_tiles * BLOCK_N
    channels = work.vectors * epilogue.VECTOR
    first = tile.group * channels
    acc, squares = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    own = first + tl.minimum(n, channels - 1)
    pdl_wait(PDL)
    for iteration in range(
        tile.taps * work.k_tiles.to(tl.int32)
    ):  # one loop, so that the pipeline never drains
        tap, k_tile = split(iteration, work.k_tiles)
        t = row * work.stride.to(tl.int32) + tile.first_shift + tap * tile.shift
        c = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
        source = pointers(x, t, tile.group * size_k + c[None, :], tile.batch)
        a = tl.load(source, (t >= 0) & (t < length.to(tl.int32)), 0.0)
        if PACKED:
            place = c[:, None] * width + n if INPUTS_FIRST else n * size_k + c[:, None]
            b = tl.load(weight + packed_matrix(work, tile, tap) * size_k * width + place)
        else:
            b = tl.load(pointers(weight.rows, own, c[:, None]))
            squares += b.to(tl.float32) * b.to(tl.float32)
            b = nudge_for_tf32(b) if PRECISION == "tf32" else b
        if WIDEN:
            a, b = a.to(tl.float32), b.to(tl.float32)
        if PRECISION == "tf32":
            a = nudge_for_tf32(a)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    if not PACKED:
        acc = normalise(weight, acc, own, tl.sum(squares, 0, keep_dims=True))
    finish_tile(epilogue, acc, tile.batch, row * work.phases + tile.phase, first + n, first + channels)


@triton.jit
def conv_depthwise(
    x: Matrix,
    length: tl.tensor,
    weight: "tl.tensor | Unpacked",
    work: ConvWork,
    epilogue: EpilogueArguments,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    UNROLL: tl.constexpr,
    PACKED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes a depthwise convolution and its epilogue, with a program for each tile.

    `MULTIPLIER` outputs read each input channel. It is 0 if there is only one input channel.
    """
    pdl_launch_dependents(PDL)
    tile = tile_at(work, tl.program_id(0))
    row = tile.row_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile.channel_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    channels = work.vectors * epilogue.VECTOR
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    squares, own = tl.zeros([1, BLOCK_N], tl.float32), tl.minimum(n, channels - 1)
    t = row * work.stride.to(tl.int32) + tile.first_shift
    source = pointers(x, t, n // MULTIPLIER if MULTIPLIER > 0 else 0, tile.batch)
    hop, in_channels = tile.shift * (x.pitch * x.VECTOR), n < channels.to(tl.int32)
    pdl_wait(PDL)
    for first in range(0, tile.taps, UNROLL):
        for offset in tl.static_range(UNROLL):  # so that the loads are in flight together
            tap = first + offset
            inside = ((t + tap * tile.shift).to(tl.uint32) < length.to(tl.uint32)) & (tap < tile.taps)
            a = tl.load(source + tap * hop, inside & in_channels if MULTIPLIER > 0 else inside, 0.0)
            if PACKED:
                place = weight + packed_matrix(work, tile, tap) * channels + n
            else:
                place = pointers(weight.rows, own, tap)
            b = tl.load(place, in_channels & (tap < tile.taps), 0.0).to(tl.float32)
            acc, squares = acc + a.to(tl.float32) * b, squares + b * b
    if not PACKED:
        acc = normalise(weight, acc, own, tl.where(in_channels, squares, 1.0))
    finish_tile(epilogue, acc, tile.batch, row * work.phases + tile.phase, n)
