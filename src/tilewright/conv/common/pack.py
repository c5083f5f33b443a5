"""The kernels that ready the weight and the input. `tilewright.conv.packing` gives their forms."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.conv.common.work import split
from tilewright.primitives.matrices import Matrix, pointers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


class Axis(NamedTuple):
    size: tl.int64
    padded: tl.int64
    INTERLEAVED: tl.constexpr
    """Whether it is put in the order that `interleave` gives."""


class Unpacked(NamedTuple):
    """A weight as it is, with a row for each output channel, and weight norm's magnitude if there is one."""

    rows: Matrix
    magnitude: Matrix | None
    NORMED: tl.constexpr


@triton.jit
def normalise(weight: Unpacked, acc: tl.tensor, row: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Applies weight norm to the sums instead. `squares` is that of each row's elements."""
    if weight.NORMED:
        acc *= tl.load(pointers(weight.magnitude, 0, 0, row)).to(tl.float32) / tl.sqrt(squares)
    return acc


@triton.jit
def conv_weights(
    weight: Matrix,
    magnitude: Matrix,
    packed: tl.tensor,
    outer: Axis,
    inner: Axis,
    taps: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    TF32: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Packs the weight, with one program for each `weight[i]`.

    That slice is also what weight norm scales, so the norm is folded in here. `VECTOR` divides a packed row,
    and the weight's own divides its taps.
    """
    pdl_launch_dependents(PDL)
    group, place = split(tl.program_id(0), outer.padded)
    place, size = source_of(outer, place), inner.size.to(tl.int32)
    count, padded = taps.to(tl.int32) // weight.VECTOR * weight.VECTOR, inner.padded // VECTOR * VECTOR
    i, present = group * outer.size + place, place < outer.size
    pdl_wait(PDL)
    if magnitude is not None:
        squares = tl.zeros([BLOCK, TAPS], tl.float32)
        for first in range(0, size, BLOCK):
            for first_tap in range(0, count, TAPS):
                j, tap = first + tl.arange(0, BLOCK)[:, None], first_tap + tl.arange(0, TAPS)[None, :]
                block = tl.load(pointers(weight, j, tap, i), present & (j < size) & (tap < count), 0.0)
                squares += block.to(tl.float32) * block.to(tl.float32)
        scale = tl.load(pointers(magnitude, 0, 0, i), present, 0.0).to(tl.float32) / tl.sqrt(tl.sum(squares))
    for first in range(0, padded.to(tl.int32), BLOCK):
        for first_tap in range(0, count, TAPS):
            column, tap = first + tl.arange(0, BLOCK)[:, None], first_tap + tl.arange(0, TAPS)[None, :]
            j = source_of(inner, column)
            exists = present & (j < size) & (tap < count)
            block = tl.load(pointers(weight, j, tap, i), exists, 0.0)
            if magnitude is not None:
                block = tl.where(exists, block * scale, 0.0)
            if TF32:
                block = round_to_tf32(block)
            target = packed + (tap * tl.num_programs(0) + tl.program_id(0)) * padded + column
            tl.store(target, block, (column < padded) & (tap < count))


@triton.jit
def source_of(axis: Axis, place: tl.tensor) -> tl.tensor:
    return interleave(place) if axis.INTERLEAVED else place


@triton.jit
def interleave(column: tl.tensor) -> tl.tensor:
    """The channel for a column of wgmma's sums, so that a thread's four pairs in every 32 are adjacent."""
    return column & ~30 | (column & 6) << 2 | (column & 24) >> 2


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores would truncate, which shrinks every product a little."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & ~0x1FFF).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, float("nan"))


@triton.jit
def conv_input(
    x: Matrix,
    x_copy: Matrix,
    time: Axis,
    channels: Axis,
    groups: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TIME_FIRST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copies the input to channels-last and pads it with zeros, with a program for each tile.

    `x` is [batch, channels, time] if `TIME_FIRST` is false. `channels.padded` counts vectors.
    """
    pdl_launch_dependents(PDL)
    width = channels.padded * x_copy.VECTOR
    column_tiles, row_tiles = tl.cdiv(width, COLUMNS), tl.cdiv(time.padded, ROWS)
    index, column_tile = split(tl.program_id(0), column_tiles)
    index, group = split(index, groups)
    batch, row_tile = split(index, row_tiles)
    t = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    c = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel = group * channels.size + c
    source = pointers(x, t, channel, batch) if TIME_FIRST else pointers(x, channel, t, batch)
    pdl_wait(PDL)
    tile = tl.load(source, (t < time.size) & (c < channels.size), 0.0)
    tl.store(pointers(x_copy, t, group * width + c, batch), tile, (t < time.padded) & (c < width))
