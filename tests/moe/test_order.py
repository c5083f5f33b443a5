"""The device's walk over all experts' tiles, on the MI350's topology."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.support.cases import DEVICE
from tilewright.moe.common.work import GroupedWork, TileTable, count_tiles, expert_tile_at, fill_table
from tilewright.tiling import MI350, TileOrder, plan_order

K, N_TILES = 2880, 45
ROW_BYTES, COLUMN_BYTES = 128 * K * 2, 128 * K * 17 // 32
"""gpt-oss's first product, in tiles of 128 x 128."""


@triton.jit
def list_tiles(extents, experts, entries, out, n_tiles, group, transposed, runs):
    fill_table(TileTable(entries, 0, 1 << 30, tl.constexpr(128)), extents, tl.cast(experts, tl.int64), 4)
    tl.debug_barrier()
    work = GroupedWork(entries, n_tiles, TileOrder(group, transposed, runs), tl.constexpr(128))
    tiles = count_tiles(work)
    for index in range(tiles):
        tile = expert_tile_at(work, index, tiles)
        for n in tl.static_range(4):
            tl.store(out + 4 * index + n, tile[n])


def walk(counts, order):
    """Each index's expert, first row, rows and column tile."""
    rows = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    extents, m_tiles = torch.stack([rows.cumsum(0).int() - rows, rows], 1), sum(-(-x // 128) for x in counts)
    out = rows.new_empty(m_tiles * N_TILES, 4)
    list_tiles[(1,)](extents, len(counts), rows.new_empty(1 + m_tiles, 4), out, N_TILES, *order)
    return [tuple(tile) for tile in out.tolist()]


def fetched(tiles):
    """The bytes that the dies' waves touch, if no wave leaves any for the next."""
    total = 0
    for die in range(MI350.dies):
        own = tiles[die :: MI350.dies]
        for wave in (own[n : n + MI350.units_per_die] for n in range(0, len(own), MI350.units_per_die)):
            total += ROW_BYTES * len({x[1] for x in wave}) + COLUMN_BYTES * len({x[::3] for x in wave})
    return total


def test_the_planned_walk_takes_each_tile_once_and_fetches_less():
    counts = [700, 0, 1, 129, 256, 300]
    planned = walk(counts, plan_order(11, N_TILES, ROW_BYTES, COLUMN_BYTES, MI350)._replace(runs=MI350.dies))
    assert sorted(planned) == [
        (expert, sum(counts[:expert]) + done, min(128, rows - done), n)
        for expert, rows in enumerate(counts)
        for done in range(0, rows, 128)
        for n in range(N_TILES)
    ]
    by_die = [x[0] for die in range(MI350.dies) for x in planned[die :: MI350.dies]]
    assert by_die == sorted(by_die)  # so an expert is on as few dies as possible
    assert fetched(planned) < 0.8 * fetched(walk(counts, TileOrder(1)))
