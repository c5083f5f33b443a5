"""The tables of row tiles, and the way from a program's index to its tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.moe import schedule
from tilewright.tiling import TileOrder
from tilewright.tiling.device import step_at, tile_at

ENTRY_WORDS = tl.constexpr(schedule.ENTRY_WORDS)


class TileTable(NamedTuple):
    """A class's table. Each row tile's entry has its expert, that one's extent, and that one's first tile."""

    entries: tl.tensor
    above: tl.int64
    """The class takes the experts with more rows than this, and at most `most`."""
    most: tl.int64
    BLOCK_M: tl.constexpr


class GroupedWork(NamedTuple):
    entries: tl.tensor
    n_tiles: tl.int64
    order: TileOrder
    BLOCK_M: tl.constexpr


class ExpertTile(NamedTuple):
    expert: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor
    n_tile: tl.tensor


@triton.jit
def fill_table(table: TileTable, extents: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr) -> None:
    total = tl.cast(0, tl.int32)
    for first in range(0, experts.to(tl.int32), BLOCK):
        expert = first + tl.arange(0, BLOCK)
        start, rows = (
            tl.load(extents + 2 * expert, expert < experts),
            tl.load(extents + 2 * expert + 1, expert < experts, 0),
        )
        total = add_entries(table, total, expert, start, rows)
    tl.store(table.entries, total)


@triton.jit
def add_entries(
    table: TileTable, total: tl.tensor, expert: tl.tensor, start: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Adds some experts' tiles to the `total` that the table has, and returns the new total."""
    tiles = tl.where((rows > table.above) & (rows <= table.most), tl.cdiv(rows, table.BLOCK_M), 0)
    first_tile = total + tl.cumsum(tiles, 0) - tiles
    for n in range(tl.max(tiles)):
        words = (expert, start, rows, first_tile)
        for word in tl.static_range(ENTRY_WORDS):
            tl.store(table.entries + (1 + first_tile + n) * ENTRY_WORDS + word, words[word], n < tiles)
    return total + tl.sum(tiles)


@triton.jit
def count_tiles(work: GroupedWork) -> tl.tensor:
    return tl.load(work.entries) * work.n_tiles.to(tl.int32)


@triton.jit
def expert_tile_at(work: GroupedWork, index: tl.tensor, tiles: tl.tensor) -> ExpertTile:
    """The walk takes expert after expert, each in the planned order. Each die gets one run of it."""
    n_tiles = work.n_tiles.to(tl.int32)
    step = step_at(index, tiles, tl.cast(work.order.runs, tl.int32))
    entry = work.entries + (1 + step // n_tiles) * ENTRY_WORDS
    expert, start, rows, first_tile = (
        tl.load(entry),
        tl.load(entry + 1),
        tl.load(entry + 2),
        tl.load(entry + 3),
    )
    m_tile, n_tile = 0, step - first_tile * n_tiles
    if rows > work.BLOCK_M:  # one row of tiles has only one order, and a short tile would feel the divisions
        order = work.order.group, work.order.transposed, 1
        m_tile, n_tile = tile_at(n_tile, tl.cdiv(rows, work.BLOCK_M), n_tiles, order)
    done = m_tile * work.BLOCK_M
    return ExpertTile(expert, start + done, tl.minimum(rows - done, work.BLOCK_M), n_tile)
