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
    """The vector for which `interleave` orders it, or 0."""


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


class StockWeight(NamedTuple):
    """A weight in PyTorch's layout, which is read in blocks of `BLOCK` channels and `TAPS` taps."""

    weight: Matrix
    magnitude: Matrix | None
    channels: tl.int64
    """The size of the second axis."""
    taps: tl.int64
    """The taps, in the weight's vectors."""
    BLOCK: tl.constexpr
    TAPS: tl.constexpr


@triton.jit
def scale_of(source: StockWeight, i: tl.tensor, present: tl.tensor) -> tl.tensor:
    """The factor by which weight norm scales `weight[i]`."""
    size, taps = source.channels.to(tl.int32), source.taps.to(tl.int32) * source.weight.VECTOR
    squares = tl.zeros([source.BLOCK, source.TAPS], tl.float32)
    for first in range(0, size, source.BLOCK):
        for first_tap in range(0, taps, source.TAPS):
            j, tap = (
                first + tl.arange(0, source.BLOCK)[:, None],
                first_tap + tl.arange(0, source.TAPS)[None, :],
            )
            block = tl.load(pointers(source.weight, j, tap, i), present & (j < size) & (tap < taps), 0.0)
            squares += block.to(tl.float32) * block.to(tl.float32)
    return tl.load(pointers(source.magnitude, 0, 0, i), present, 0.0).to(tl.float32) / tl.sqrt(
        tl.sum(squares)
    )


@triton.jit
def conv_scales(source: StockWeight, scales: tl.tensor, PDL: tl.constexpr) -> None:
    """Finds weight norm's factors, with a program for each, for a kernel that reads across the first axis."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    tl.store(scales + tl.program_id(0), scale_of(source, tl.program_id(0), True))


@triton.jit
def conv_weights(
    source: StockWeight,
    scales: tl.tensor,
    packed: tl.tensor,
    outer: Axis,
    inner: Axis,
    VECTOR: tl.constexpr,
    SWAPS: tl.constexpr,
    TF32: tl.constexpr,
    NORMED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Packs the weight and folds in weight norm, with one program for each packed row of all taps.

    That is `weight[i]`, whose norm the program finds itself, unless it `SWAPS` the axes and reads `scales`.
    `VECTOR` divides a packed row.
    """
    pdl_launch_dependents(PDL)
    group, place = split(tl.program_id(0), outer.padded)
    place, size = source_of(outer, place), inner.size.to(tl.int32)
    taps, padded = source.taps.to(tl.int32) * source.weight.VECTOR, inner.padded // VECTOR * VECTOR
    present = place < outer.size
    pdl_wait(PDL)
    if NORMED and not SWAPS:
        scale = scale_of(source, group * outer.size + place, present)
    for first in range(0, padded.to(tl.int32), source.BLOCK):
        for first_tap in range(0, taps, source.TAPS):
            column = first + tl.arange(0, source.BLOCK)[:, None]
            own, tap = source_of(inner, column), first_tap + tl.arange(0, source.TAPS)[None, :]
            if SWAPS:
                i, j = group * size + own, place
            else:
                i, j = group * outer.size + place, own
            exists = present & (own < size) & (tap < taps)
            block = tl.load(pointers(source.weight, j, tap, i), exists, 0.0)
            if NORMED:
                block = tl.where(exists, block * (tl.load(scales + i, own < size) if SWAPS else scale), 0.0)
            if TF32:
                block = nudge_for_tf32(block)
            target = packed + (tap * tl.num_programs(0) + tl.program_id(0)) * padded + column
            tl.store(target, block, (column < padded) & (tap < taps))


@triton.jit
def source_of(axis: Axis, place: tl.tensor) -> tl.tensor:
    return interleave(place, axis.INTERLEAVED) if axis.INTERLEAVED > 0 else place


@triton.jit
def interleave(column: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """The channel for a column of wgmma's sums, so that a thread's pairs, which are 8 apart, form vectors."""
    return column & ~(4 * VECTOR - 2) | (column & 6) * (VECTOR // 2) | (column & 4 * VECTOR - 8) >> 2


@triton.jit
def nudge_for_tf32(x: tl.tensor) -> tl.tensor:
    """Adds half of TF32's last place, so that the tensor cores, which truncate an operand, round it."""
    power_of_two = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    return x + power_of_two * 2**-11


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
