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
    """Each warp takes `BLOCKS` blocks of time for 8 vectors of channels. Channels vary fastest."""

    length: gl.int64
    vectors: gl.int64
    """The channels, in vectors."""
    programs: gl.int64
    """Those of one sequence."""
    VECTOR: gl.constexpr
    BLOCKS: gl.constexpr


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
    """x and y are channels-last. Only the programs that reach an edge of their sequence pay for it."""
    pdl_launch_dependents(PDL)
    sequence = gl.program_id(0) // grid.programs.to(gl.int32) * grid.length * grid.vectors * grid.VECTOR
    earliest, _ = place_of(grid, 0)
    latest, _ = place_of(grid, WARPS - 1)
    if (earliest == 0) | (latest + 8 * (grid.BLOCKS + 1) > grid.length):
        walk(x + sequence, up, down, parameters, y + sequence, grid, LOGSCALE, PDL, AT_EDGE=True)
    else:
        walk(x + sequence, up, down, parameters, y + sequence, grid, LOGSCALE, PDL, AT_EDGE=False)


@gluon.jit
def place_of(grid: WarpGrid, warp: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A warp's first sample and its first vector."""
    index = (gl.program_id(0) % grid.programs.to(gl.int32) * WARPS + warp).to(gl.uint32)
    across = (grid.vectors.to(gl.uint32) + 7) // 8
    return (index // across).to(gl.int32) * (8 * grid.BLOCKS), (index % across).to(gl.int32) * 8


@gluon.jit
def walk(
    x: gl.tensor,
    up: gl.tensor,
    down: gl.tensor,
    parameters: gl.tuple,
    y: gl.tensor,
    grid: WarpGrid,
    LOGSCALE: gl.constexpr,
    PDL: gl.constexpr,
    AT_EDGE: gl.constexpr,
) -> None:
    """Every load is issued before the first product, so a warp waits for memory only once."""
    ROWS: gl.constexpr = 8 * grid.VECTOR
    length, vectors = grid.length.to(gl.int32), grid.vectors.to(gl.int32)
    time, vector, element = block_indices(grid)
    channel, pitch = gl.minimum(vector, vectors - 1) * grid.VECTOR + element, vectors * grid.VECTOR
    pdl_wait(PDL)
    blocks: gl.tuple = ()
    for n in gl.static_range(-1, grid.BLOCKS + 1):
        t = gl.minimum(gl.maximum(time + 8 * n, 0), length - 1) if AT_EDGE else time + 8 * n
        blocks += (as_rows(gl.load(x + (t * pitch + channel))),)
    warp, row, _ = indices(filled(0, ROWS, 16))
    own = gl.minimum(place_of(grid, warp)[1] + row % 8, vectors - 1) * grid.VECTOR + row // 8
    alpha, gain = load_parameters(parameters, own, LOGSCALE)
    starts, ends, sums = downsampling(down, 0), downsampling(down, 16), filled(0, ROWS, 8)
    for n in gl.static_range(grid.BLOCKS + 1):
        if AT_EDGE or n == 0:
            doubles = upsampling(up, grid, 8 * n, AT_EDGE)
        doubled = dot(beside(blocks[n], blocks[n + 1]), doubles, filled(0, ROWS, 16))
        parts = in_two_parts(snake(doubled, alpha, gain, FAST_SINE=True), x.dtype.element_ty)
        if n > 0:
            t, outputs = time + 8 * (n - 1), dot(parts[0], ends, dot(parts[1], ends, sums))
            inside = (vector < vectors) & (t < length) if AT_EDGE else vector < vectors
            gl.store(y + (t * pitch + channel), as_block(outputs, t), inside)
        sums = dot(parts[0], starts, dot(parts[1], starts, filled(0, ROWS, 8)))


@gluon.jit
def block_indices(grid: WarpGrid) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The samples, vectors and elements of each warp's first block, as [warps, 8, 8, VECTOR]."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 2, 1, grid.VECTOR], [1, 4, 8, 1], [WARPS, 1, 1, 1], [3, 1, 2, 0]
    )
    first, vector = place_of(grid, gl.arange(0, WARPS, along(0, layout))[:, None, None, None])
    return (
        first + gl.arange(0, 8, along(1, layout))[None, :, None, None],
        vector + gl.arange(0, 8, along(2, layout))[None, None, :, None],
        gl.arange(0, grid.VECTOR, along(3, layout))[None, None, None, :],
    )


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
def upsampling(up: gl.tensor, grid: WarpGrid, OFFSET: gl.constexpr, AT_EDGE: gl.constexpr) -> gl.tensor:
    """From the 16 inputs that start at `t - 8` to the 16 upsampled samples that start at `2 t - 5`.

    A column past an edge repeats the edge's. Wherever an output reads it, these inputs still hold its window.
    """
    warp, row, column = indices(gl.zeros([WARPS, 16, 16], up.dtype.element_ty, RIGHT))
    sample = column - 5 + 0 * warp
    if AT_EDGE:
        t = place_of(grid, warp)[0] + OFFSET
        sample = gl.minimum(
            gl.maximum(sample, -2 * gl.minimum(t, 8)), 2 * gl.minimum(grid.length.to(gl.int32) - t, 8) - 1
        )
    return 2 * load_band(up, sample + 5 - 2 * (row - 8))


@gluon.jit
def downsampling(down: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """From the 16 upsampled samples that start at `2 t - 5 + FIRST` to the 8 outputs that start at `t`."""
    warp, row, column = indices(gl.zeros([WARPS, 16, 8], down.dtype.element_ty, RIGHT))
    return load_band(down, FIRST + row - 2 * column + 0 * warp)


@gluon.jit
def load_band(taps: gl.tensor, tap: gl.tensor) -> gl.tensor:
    return gl.load(taps + tap, tap.to(gl.uint32) < TAPS, 0.0)


@gluon.jit
def in_two_parts(x: gl.tensor, DTYPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Two 16-bit operands whose sum is `x`, so that the result is rounded only once."""
    high = x.to(DTYPE)
    return high, (x - widened(high)).to(DTYPE)
