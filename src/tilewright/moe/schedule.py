"""How the rows are cut into tiles, in which order those are taken, and where everything lies in scratch.

The host never knows an expert's rows. It only plans *classes* of tiles, each with a kernel of its own. The
device puts each expert into the first class whose tile holds all its rows, or else into the last.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.gemm.schedule import element_bytes, topology
from tilewright.moe.problem import MoeProblem, Projection
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import SCRATCH_ALIGNMENT, cdiv, round_up
from tilewright.tiling import TileOrder, plan_order

ENTRY_WORDS = 4
"""The int32 words in one entry of a class's table. The first entry holds only the number of the others."""


class ScratchLayout(NamedTuple):
    """Byte offsets in scratch."""

    positions: int
    """[pairs]: the row of each pair that has an expert here."""
    sources: int
    """[pairs]: the token of each row."""
    extents: int
    """[E, 2]: each expert's first row, and its number of rows."""
    inner: int
    """[pairs, inner_pitch]: the activation's results."""
    outer: int
    """[splits, pairs, outer_pitch]: the experts' outputs. First it may hold the gathered rows of x."""
    tables: tuple[int, ...]
    end: int
    inner_pitch: int
    outer_pitch: int
    splits: int
    """The parts of K for which the second product stores separate sums."""


@dataclass(frozen=True)
class ProductSchedule:
    """One product's tiles, in one class."""

    n_tiles: int
    order: TileOrder
    """The order within an expert. Its runs divide the tiles of all experts together."""
    programs: int


def most_row_tiles(problem: MoeProblem, block_m: int) -> int:
    """An expert's last tile may have a single row."""
    used = min(problem.experts, problem.pairs)
    return used + (problem.pairs - used) // block_m


def lay_out(
    problem: MoeProblem,
    heights: Sequence[int],
    inner_pitch: int,
    outer_pitch: int,
    itemsize: int = 2,
    splits: int = 1,
) -> ScratchLayout:
    """`heights` is each class's `block_m`."""
    sizes = [4 * problem.pairs, 4 * problem.pairs, 8 * problem.experts]
    sizes[-1] += itemsize * max(heights) * max(inner_pitch, outer_pitch)  # TMA's views start a tile early
    sizes += [itemsize * problem.pairs * pitch for pitch in (inner_pitch, splits * outer_pitch)]
    sizes += [4 * ENTRY_WORDS * (1 + most_row_tiles(problem, height)) for height in heights]
    offsets = [0, *itertools.accumulate(round_up(size, SCRATCH_ALIGNMENT) for size in sizes)]
    positions, sources, extents, inner, outer, *tables, end = offsets
    return ScratchLayout(
        positions, sources, extents, inner, outer, tuple(tables), end, inner_pitch, outer_pitch, splits
    )


def schedule_product(
    problem: MoeProblem,
    projection: Projection,
    device: Device,
    tile: tuple[int, int],
    width: int,
    resident: int,
    splits: int = 1,
) -> ProductSchedule:
    """`tile` is (block_m, block_n), and tiles must cover `width` columns, `splits` times.

    The order is planned for an expert that gets every token, and one with fewer rows takes a part of it.
    """
    (block_m, block_n), chip = tile, topology(device, resident)
    m_tiles, n_tiles = (
        cdiv(problem.tokens, block_m),
        splits * cdiv(width * projection.rows_per_column, block_n),
    )
    sizes = 2 * projection.k * block_m, int(projection.k * block_n * element_bytes(projection.weight))
    order = plan_order(m_tiles, n_tiles, *sizes, chip) if m_tiles > 1 else TileOrder(1)
    if order.transposed:
        # Experts' short last tiles put programs out of step, so a second group would fetch the weights again.
        usual = min(problem.pairs // problem.experts // block_m + 2, chip.cache_bytes // (2 * sizes[0]))
        order = order._replace(group=max(order.group, usual))
    programs = min(most_row_tiles(problem, block_m) * n_tiles, chip.dies * chip.units_per_die)
    return ProductSchedule(n_tiles=n_tiles, order=order._replace(runs=chip.dies), programs=programs)
