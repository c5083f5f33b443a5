"""Tile orders inside a Triton or Gluon kernel. Importing this module imports Triton."""

import triton
import triton.language as tl

from tilewright.tiling.order import TileOrder

__all__ = ["tile_at"]


@triton.jit
def tile_at(
    index: tl.tensor, m_tiles: tl.tensor, n_tiles: tl.tensor, order: TileOrder
) -> tuple[tl.tensor, tl.tensor]:
    """`order.tile_at(index, m_tiles, n_tiles)` as int32 scalars, for `index < m_tiles * n_tiles < 2**31`.

    Arguments are integer scalars of any width, or constants; `order` may be a plain tuple of its fields.
    It takes two 32-bit divisions, and two more if the order has several runs.
    """
    step = tl.cast(index, tl.int32)
    rows, columns = tl.cast(m_tiles, tl.int32), tl.cast(n_tiles, tl.int32)
    group, transposed, runs = order
    group, transposed, runs = tl.cast(group, tl.int32), tl.cast(transposed, tl.int1), tl.cast(runs, tl.int32)

    step = step_at(step, rows * columns, runs)
    length, breadth = tl.where(transposed, columns, rows), tl.where(transposed, rows, columns)
    group = tl.minimum(group, breadth)  # so that `group * length` cannot overflow
    first = step // (group * length) * group
    step -= first * length
    width = tl.minimum(group, breadth - first)
    along, across = step // width, first + step % width
    return tl.where(transposed, across, along), tl.where(transposed, along, across)


@triton.jit
def step_at(index: tl.tensor, tiles: tl.tensor, runs: tl.tensor) -> tl.tensor:
    """The place of an index in a walk of `tiles`, which is cut into runs that take indices in turn."""
    if runs > 1:
        run = index % runs
        index = run * (tiles // runs) + tl.minimum(run, tiles % runs) + index // runs
    return index
