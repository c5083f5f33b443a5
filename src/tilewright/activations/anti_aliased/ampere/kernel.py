"""Both filters as `mma.sync` products with banded matrices. Nothing passes through shared memory.

Channels are the rows of each product, and time is its columns. A step takes a *block* of 8 inputs, and with
the block before it makes 16 upsampled samples. With the 16 before them, those finish a block of outputs.
The few outputs that read the activation's replicated edges fit no band, so they have their own programs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.activations.anti_aliased import problem
from tilewright.activations.anti_aliased.snake import load_parameters, snake
from tilewright.primitives.gluon import end_basic_block
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.warp_matrices import MATRIX, RIGHT, WARPS, beside, dot, filled, indices, renamed

TAPS = gl.constexpr(problem.TAPS)
EDGE, EDGE_CHANNELS = gl.constexpr(3), gl.constexpr(64)
"""The outputs at each end whose filter reaches past it, and the channels of a program that computes one."""


class WalkGrid(NamedTuple):
    """A *walk* takes a vector of channels along a segment of time. A warp has 8, and vectors vary fastest."""

    length: gl.int64
    vectors: gl.int64
    """The channels, in vectors."""
    edge_programs: gl.int64
    programs: gl.int64
    """Those of one sequence, where the edges' come first."""
    steps: gl.int64
    """A walk's steps, of which the first finishes no outputs."""
    VECTOR: gl.constexpr
    UNROLL: gl.constexpr
    """The steps whose inputs are loaded together, while the ones before them run."""


class FilteredSnake(NamedTuple):
    up: gl.tensor
    down: gl.tensor
    parameters: gl.tuple
    LOGSCALE: gl.constexpr


@gluon.jit
def snake_anti_aliased_mma(
    x: gl.tensor,
    up: gl.tensor,
    down: gl.tensor,
    parameters: gl.tuple,
    y: gl.tensor,
    grid: WalkGrid,
    LOGSCALE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """x and y are channels-last. A program takes 32 walks, or one output at an edge."""
    pdl_launch_dependents(PDL)
    programs, edge_programs = grid.programs.to(gl.uint32), grid.edge_programs.to(gl.uint32)
    sequence, index = gl.program_id(0).to(gl.uint32) // programs, gl.program_id(0).to(gl.uint32) % programs
    start = sequence * grid.length * grid.vectors * grid.VECTOR
    activation = FilteredSnake(up, down, parameters, LOGSCALE)
    pdl_wait(PDL)
    if index < edge_programs:
        finish_edge(x + start, y + start, activation, grid, index.to(gl.int32))
    else:
        walk(x + start, y + start, activation, grid, index - edge_programs)


@gluon.jit
def walk(x: gl.tensor, y: gl.tensor, activation: FilteredSnake, grid: WalkGrid, index: gl.tensor) -> None:
    """The loop stays rolled, since a warp would wait for each instruction that it runs only once."""
    ROWS: gl.constexpr = 8 * grid.VECTOR
    length, pitch = grid.length.to(gl.int32), grid.vectors.to(gl.int32) * grid.VECTOR
    warp, time, own, element = block_indices(grid)
    first, channel = start_of(grid, index, warp, own)
    source, place, last = x + element, (first + time) * pitch + channel, (length - 1) * pitch + channel
    lowest, end = gl.maximum(first, EDGE) * pitch, (length - EDGE) * pitch
    previous = as_rows(load_blocks(source, gl.maximum(place - 8 * pitch, channel), last, pitch, 1)[0])
    upcoming = load_blocks(source, place, last, pitch, grid.UNROLL)
    doubles = upsampling(activation.up)
    starts, ends = downsampling(activation.down, 0), downsampling(activation.down, 16)
    warps, row, _ = indices(filled(0, ROWS, 16))
    channels = start_of(grid, index, warps, row % 8)[1] + row // 8
    alpha, gain = load_parameters(activation.parameters, channels, activation.LOGSCALE)
    sums = filled(0, ROWS, 8)
    for done in range(0, 8 * grid.steps.to(gl.int32), 8 * grid.UNROLL):
        blocks = [as_rows(block) for block in upcoming]
        upcoming = load_blocks(source, place + (done + 8 * grid.UNROLL) * pitch, last, pitch, grid.UNROLL)
        end_basic_block()
        for n in gl.static_range(grid.UNROLL):
            doubled = dot(beside(previous, blocks[n]), doubles, filled(0, ROWS, 16))
            high, low = in_two_parts(snake(doubled, alpha, gain, FAST_SINE=True), x.dtype.element_ty)
            offset, outputs = place + (done + 8 * n - 8) * pitch, dot(high, ends, dot(low, ends, sums))
            gl.store(y + element + offset, as_block(outputs, offset), (offset >= lowest) & (offset < end))
            previous, sums = blocks[n], dot(high, starts, dot(low, starts, filled(0, ROWS, 8)))


@gluon.jit
def finish_edge(
    x: gl.tensor, y: gl.tensor, activation: FilteredSnake, grid: WalkGrid, index: gl.tensor
) -> None:
    """Computes one output for `EDGE_CHANNELS` channels by the definition, with a row for each tap."""
    layout: gl.constexpr = gl.BlockedLayout([8, 1], [2, 16], [1, WARPS], [1, 0])
    length, pitch = grid.length.to(gl.int32), grid.vectors.to(gl.int32) * grid.VECTOR
    block, which = index // (2 * EDGE), index % (2 * EDGE)
    t = clamp(gl.where(which < EDGE, which, length + which - 2 * EDGE), length)
    tap = gl.arange(0, 16, along(0, layout))[:, None]
    channel = clamp(block * EDGE_CHANNELS + gl.arange(0, EDGE_CHANNELS, along(1, layout))[None, :], pitch)
    sample = clamp(2 * t - 5 + gl.minimum(tap, TAPS - 1), 2 * length)
    doubled = gl.zeros([16, EDGE_CHANNELS], gl.float32, layout)
    for n in gl.static_range(TAPS // 2):
        inputs = gl.load(x + (clamp((sample + 5) // 2 - n, length) * pitch + channel)).to(gl.float32)
        doubled += 2 * gl.load(activation.up + 2 * n + (sample + 5) % 2).to(gl.float32) * inputs
    alpha, gain = load_parameters(activation.parameters, channel, activation.LOGSCALE)
    terms = snake(doubled, alpha, gain, FAST_SINE=True) * load_band(activation.down, tap)
    gl.store(y + (t * pitch + channel), gl.sum(terms, 0)[None, :])


@gluon.jit
def clamp(index: gl.tensor, size: gl.tensor) -> gl.tensor:
    return gl.minimum(gl.maximum(index, 0), size - 1)


@gluon.jit
def start_of(
    grid: WalkGrid, index: gl.tensor, warp: gl.tensor, own: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The first sample and the first channel of a warp's `own` walk."""
    number, vectors = (index * WARPS + warp.to(gl.uint32)) * 8 + own.to(gl.uint32), grid.vectors.to(gl.uint32)
    samples = 8 * (grid.steps.to(gl.int32) - 1)
    return (number // vectors).to(gl.int32) * samples, (number % vectors).to(gl.int32) * grid.VECTOR


@gluon.jit
def load_blocks(
    source: gl.tensor, place: gl.tensor, last: gl.tensor, pitch: gl.tensor, COUNT: gl.constexpr
) -> gl.tuple:
    """`place` and `last` are offsets of vectors. The last sample stands in for those after it."""
    blocks: gl.tuple = ()
    for n in gl.static_range(COUNT):
        blocks += (gl.load(source + gl.minimum(place + 8 * n * pitch, last)),)
    return blocks


@gluon.jit
def block_indices(grid: WalkGrid) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The indices along a block's axes: warps, samples, walks, and the elements of a vector."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 2, 1, grid.VECTOR], [1, 4, 8, 1], [WARPS, 1, 1, 1], [3, 1, 2, 0]
    )
    return (
        gl.arange(0, WARPS, along(0, layout))[:, None, None, None],
        time_of(gl.arange(0, 8, along(1, layout)))[None, :, None, None],
        gl.arange(0, 8, along(2, layout))[None, None, :, None],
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
def upsampling(up: gl.tensor) -> gl.tensor:
    """From the 16 inputs that start at `t - 8` to the 16 upsampled samples that start at `2 t - 5`."""
    warp, row, column = indices(gl.zeros([WARPS, 16, 16], up.dtype.element_ty, RIGHT))
    return 2 * load_band(up, column - 2 * (time_of(row) - 8) + 0 * warp)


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
    """Two 16-bit operands whose sum is `x`, so that the result is rounded only once.

    A product with minus the identity subtracts the first, which then need not be unpacked.
    """
    warp, row, column = indices(gl.zeros([WARPS, 16, 16], DTYPE, RIGHT))
    high = x.to(DTYPE)
    return high, dot(high, gl.where(row + 0 * warp == column, -1.0, 0.0).to(DTYPE), x).to(DTYPE)
