"""Both filters as `mma.sync` products with banded matrices. Nothing passes through shared memory.

Channels are the rows of each product, and time is its columns. A step takes a *block* of 8 inputs, and with
the block before it makes 16 upsampled samples. With the 16 before them, those finish a block of outputs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.activations.anti_aliased import problem
from tilewright.activations.anti_aliased.snake import load_parameters, snake
from tilewright.primitives.gluon import widened
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.warp_matrices import MATRIX, RIGHT, WARPS, beside, dot, filled, indices, renamed

TAPS = gl.constexpr(problem.TAPS)


class WarpGrid(NamedTuple):
    """Each warp takes a segment of time for 8 vectors of channels. Channels vary fastest."""

    length: gl.int64
    vectors: gl.int64
    """The channels, in vectors."""
    programs: gl.int64
    """Those of one sequence."""
    steps: gl.int64
    """A warp's steps, of which the first finishes no outputs."""
    VECTOR: gl.constexpr
    UNROLL: gl.constexpr
    """The steps whose inputs are loaded together, while the ones before them run."""


@gluon.jit
def snake_anti_aliased_mma(
    x: gl.tensor,
    up: gl.tensor,
    down: gl.tensor,
    parameters: gl.tuple,
    y: gl.tensor,
    grid: WarpGrid,
    LOGSCALE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """x and y are channels-last. The loop stays rolled, since a warp would wait for each new instruction."""
    ROWS: gl.constexpr = 8 * grid.VECTOR
    pdl_launch_dependents(PDL)
    length, vectors = grid.length.to(gl.int32), grid.vectors.to(gl.int32)
    time, vector, element = block_indices(grid)
    sequence, pitch = gl.program_id(0) // grid.programs.to(gl.int32), vectors * grid.VECTOR
    start = sequence * grid.length * pitch + (gl.minimum(vector, vectors - 1) * grid.VECTOR + element)
    warp, row, _ = indices(filled(0, ROWS, 16))
    channel = gl.minimum(place_of(grid, warp)[1] + row % 8, vectors - 1) * grid.VECTOR + row // 8
    earliest, latest = place_of(grid, 0)[0], place_of(grid, WARPS - 1)[0]
    pdl_wait(PDL)

    place, last = time * pitch, (length - 1) * pitch
    previous = as_rows(load_blocks(x + start, gl.maximum(place - 8 * pitch, 0), last, pitch, 1)[0])
    upcoming = load_blocks(x + start, place, last, pitch, grid.UNROLL)
    inside, starts, ends = upsampling(up, -5, 10), downsampling(down, 0), downsampling(down, 16)
    alpha, gain = load_parameters(parameters, channel, LOGSCALE)
    sums = filled(0, ROWS, 8)
    for done in range(0, 8 * grid.steps.to(gl.int32), 8 * grid.UNROLL):
        blocks = [as_rows(block) for block in upcoming]
        upcoming = load_blocks(x + start, place + (done + 8 * grid.UNROLL) * pitch, last, pitch, grid.UNROLL)
        for n in gl.static_range(grid.UNROLL):
            offset, doubles = done + 8 * n, inside
            if (earliest + offset == 0) | (latest + offset + 8 > length):
                doubles = upsampling_at_edge(up, grid, offset)
            doubled = dot(beside(previous, blocks[n]), doubles, filled(0, ROWS, 16))
            high, low = in_two_parts(snake(doubled, alpha, gain, FAST_SINE=True), x.dtype.element_ty)
            target, outputs = place + (offset - 8) * pitch, dot(high, ends, dot(low, ends, sums))
            exists = (offset > 0) & (target <= last) & (vector < vectors)
            gl.store(y + start + target, as_block(outputs, target), exists)
            previous, sums = blocks[n], dot(high, starts, dot(low, starts, filled(0, ROWS, 8)))


@gluon.jit
def place_of(grid: WarpGrid, warp: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A warp's first sample and its first vector."""
    index = (gl.program_id(0) % grid.programs.to(gl.int32) * WARPS + warp).to(gl.uint32)
    across, samples = (grid.vectors.to(gl.uint32) + 7) // 8, 8 * (grid.steps.to(gl.int32) - 1)
    return (index // across).to(gl.int32) * samples, (index % across).to(gl.int32) * 8


@gluon.jit
def load_blocks(
    source: gl.tensor, place: gl.tensor, last: gl.tensor, pitch: gl.tensor, COUNT: gl.constexpr
) -> gl.tuple:
    """`place` and `last` are offsets of samples. The last one stands in for those after it."""
    blocks: gl.tuple = ()
    for n in gl.static_range(COUNT):
        blocks += (gl.load(source + gl.minimum(place + 8 * n * pitch, last)),)
    return blocks


@gluon.jit
def block_indices(grid: WarpGrid) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The samples, vectors and elements of each warp's first block, as [warps, 8, 8, VECTOR]."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 2, 1, grid.VECTOR], [1, 4, 8, 1], [WARPS, 1, 1, 1], [3, 1, 2, 0]
    )
    first, vector = place_of(grid, gl.arange(0, WARPS, along(0, layout))[:, None, None, None])
    return (
        first + time_of(gl.arange(0, 8, along(1, layout)))[None, :, None, None],
        vector + gl.arange(0, 8, along(2, layout))[None, None, :, None],
        gl.arange(0, grid.VECTOR, along(3, layout))[None, None, None, :],
    )


@gluon.jit
def time_of(place: gl.tensor) -> gl.tensor:
    """A thread has two adjacent places of a block. Their samples are 4 apart, so each access is dense."""
    return place & 8 | (place & 1) << 2 | (place & 6) >> 1


@gluon.constexpr_function
def along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in reversed(range(layout.rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def as_rows(block: gl.tensor) -> gl.tensor:
    """A thread's rows are 8 apart, so they take the channels of one vector."""
    return renamed(block.permute(0, 3, 2, 1).reshape(WARPS, 8 * block.shape[3], 8), MATRIX)


@gluon.jit
def as_block(rows: gl.tensor, like: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = like.type.layout
    return renamed(rows.reshape(WARPS, rows.shape[1] // 8, 8, 8).permute(0, 3, 2, 1), LAYOUT)


@gluon.jit
def upsampling(up: gl.tensor, first: gl.tensor, last: gl.tensor) -> gl.tensor:
    """From the 16 inputs that start at `t - 8` to the 16 upsampled samples that start at `2 t - 5`.

    The samples before `2 t + first` repeat that one, and so do those after `2 t + last`.
    """
    warp, row, column = indices(gl.zeros([WARPS, 16, 16], up.dtype.element_ty, RIGHT))
    sample = gl.minimum(gl.maximum(column - 5 + 0 * warp, first), last)
    return 2 * load_band(up, sample + 5 - 2 * (time_of(row) - 8))


@gluon.jit
def upsampling_at_edge(up: gl.tensor, grid: WarpGrid, offset: gl.tensor) -> gl.tensor:
    """Wherever an output reads a sample past an edge, the 16 inputs still hold the edge's whole window."""
    warp, _, _ = indices(gl.zeros([WARPS, 16, 16], up.dtype.element_ty, RIGHT))
    t = place_of(grid, warp)[0] + offset
    return upsampling(up, -2 * gl.minimum(t, 8), 2 * gl.minimum(grid.length.to(gl.int32) - t, 8) - 1)


@gluon.jit
def downsampling(down: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """From the 16 upsampled samples that start at `2 t - 5 + FIRST` to the 8 outputs that start at `t`."""
    warp, row, column = indices(gl.zeros([WARPS, 16, 8], down.dtype.element_ty, RIGHT))
    return load_band(down, FIRST + row - 2 * time_of(column) + 0 * warp)


@gluon.jit
def load_band(taps: gl.tensor, tap: gl.tensor) -> gl.tensor:
    return gl.load(taps + tap, tap.to(gl.uint32) < TAPS, 0.0)


@gluon.jit
def in_two_parts(x: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Two 16-bit operands whose sum is `x`, so that the result is rounded only once."""
    high = x.to(DTYPE)
    return high, (x - widened(high)).to(DTYPE)
