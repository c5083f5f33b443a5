"""Copies each token to its rows, where TMA can read them. For a few tokens it sorts the pairs too."""

import triton
import triton.language as tl

from tilewright.gemm.common.operands import OperandArguments, load_tile
from tilewright.gemm.hopper.activations import permute
from tilewright.moe.common.routing import (
    Routing,
    RowBuffer,
    load_pairs,
    moe_tables,
    pick,
    row_pointers,
    rows_of_token,
    slots_of_token,
)
from tilewright.moe.common.work import add_entries
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait

BINS = tl.constexpr(128)
"""The experts whose rows are counted at a time."""


@triton.jit
def moe_gather(
    routing: Routing,
    tables: tl.tuple,
    x: OperandArguments,
    target: RowBuffer,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    FORMAT: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Copies a token to its rows, in the order along K that a weight of this `FORMAT` wants.

    The first program fills the tables. Each other takes `BLOCK` columns of one token. If `PLACES` is 0,
    `moe_sort` has run. Otherwise the padded ids fit in so many places, and every program reads them all.
    """
    pdl_launch_dependents(True)
    pdl_wait(True)
    if tl.program_id(0) == 0:
        if PLACES > 0:
            count_into_tables(routing, tables, PLACES)
        else:
            moe_tables(routing, tables)
    else:
        blocks = tl.cdiv(target.vectors * 8, BLOCK).to(tl.int32)
        token, block = (tl.program_id(0) - 1) // blocks, (tl.program_id(0) - 1) % blocks
        tile = load_tile(x, token + tl.arange(0, 1)[:, None], block, BLOCK).to(target.data.dtype.element_ty)
        rank, count = slots_of_token(routing, token)
        rows = find_rows(routing, token, block == 0, PLACES) if PLACES > 0 else rows_of_token(routing, token)
        if FORMAT != "plain":
            tile = permute(tile, SLICE, FORMAT)
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        for n in range(count):
            tl.store(row_pointers(target, pick(rows, rank, n), column), tile, column < target.vectors * 8)


@triton.jit
def experts_at(routing: Routing, place: tl.tensor) -> tl.tensor:
    """The ids as int32. Padding, and any id whose expert is not here, gives the number of experts."""
    _, _, ids = load_pairs(routing, place)
    return tl.where((ids >= 0) & (ids < routing.experts), ids, routing.experts).to(tl.int32)


@triton.jit
def find_rows(routing: Routing, token: tl.tensor, stores: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """A pair's row is the number of pairs with an earlier expert, or with its own at an earlier place."""
    slot, place = tl.arange(0, routing.PADDED_K), tl.arange(0, PLACES)
    own = token * routing.PADDED_K + slot
    keys, own_keys = experts_at(routing, place) * PLACES + place, experts_at(routing, own) * PLACES + own
    rows = tl.sum((keys[:, None] < own_keys[None, :]).to(tl.int32), 0)
    tl.store(routing.positions + token * routing.top_k + slot, rows, stores & (slot < routing.top_k))
    return rows


@triton.jit
def count_into_tables(routing: Routing, tables: tl.tuple, PLACES: tl.constexpr) -> None:
    ids, experts = experts_at(routing, tl.arange(0, PLACES)), routing.experts.to(tl.int32)
    for n in tl.static_range(len(tables)):
        tiles, before = 0, 0
        for first in range(0, experts, BINS):
            rows = tl.histogram(ids - first, BINS, (ids >= first) & (ids < tl.minimum(first + BINS, experts)))
            start = before + tl.cumsum(rows, 0) - rows
            tiles, before = (
                add_entries(tables[n], tiles, first + tl.arange(0, BINS), start, rows),
                before + tl.sum(rows),
            )
        tl.store(tables[n].entries, tiles)
