"""Choosing a tile order for a shape."""

import functools
import math

import numpy as np

from tilewright.tiling.count import Grid, count_orders
from tilewright.tiling.order import TileOrder, default_order
from tilewright.tiling.published import published_order
from tilewright.tiling.topology import Topology


@functools.lru_cache(maxsize=4096, typed=True)
def plan_order(
    m_tiles: int, n_tiles: int, row_bytes: int, column_bytes: int, topology: Topology
) -> TileOrder:
    """The order with the least `traffic` among the default, the published rule's and a shortlist.

    `row_bytes` and `column_bytes` are what one row tile and one column tile read over all of K.
    Ties go to the default order, and then to the published one.
    """
    grid = Grid(m_tiles, n_tiles, row_bytes, column_bytes)
    grid.check()
    orders = [default_order(m_tiles, n_tiles), published_order(m_tiles, n_tiles)]
    for transposed, seen in enumerate([grid, grid.transpose()]):
        orders += [TileOrder(group, transposed, topology.dies) for group in _promising_groups(seen, topology)]
    counts = count_orders(orders, grid, topology)
    return min(counts, key=counts.__getitem__)


def _promising_groups(grid: Grid, topology: Topology) -> list[int]:
    """The best few group sizes by a rough estimate, since counting them all would take too long."""
    units = topology.units_per_die
    group = np.arange(1, min(grid.n_tiles, units) + 1)
    # A wave's rows, on average: where the group does not divide it, it starts and ends within a row.
    rows = (units + group - np.gcd(group, units)) / group
    fits = np.ceil(rows) * grid.row_bytes + group * float(grid.column_bytes) <= topology.cache_bytes
    # Each group streams all rows past its columns, which stay in the cache or come again in each wave.
    row_reads = np.ceil(grid.n_tiles / group) * grid.m_tiles * np.where(fits, 1, rows * group / units)
    column_reads = grid.n_tiles * np.where(fits, 1, np.maximum(grid.m_tiles * group / units, 1))
    estimate = row_reads * grid.row_bytes + column_reads * grid.column_bytes
    return group[np.argsort(estimate, kind="stable")[: math.isqrt(units)]].tolist()
