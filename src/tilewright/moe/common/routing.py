"""Sorts the pairs by expert, and at the end sums each token's rows.

Nothing uses atomics, and no id outside the experts is ever used as an index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.moe.common.work import fill_table
from tilewright.primitives.matrices import Matrix, pointers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait

IN_FLIGHT = tl.constexpr(4)
"""The rows of a token that are loaded at a time."""


class Routing(NamedTuple):
    """`ScratchLayout` describes the arrays."""

    ids: Matrix
    positions: tl.tensor
    sources: tl.tensor
    extents: tl.tensor
    tokens: tl.int64
    top_k: tl.int64
    experts: tl.int64
    PADDED_K: tl.constexpr
    """The power of two that holds `top_k`."""


class RowBuffer(NamedTuple):
    """A matrix in scratch, with a row for each sorted pair."""

    data: tl.tensor
    vectors: tl.int64
    """Its pitch, in vectors of 8 elements."""


@triton.jit
def row_pointers(buffer: RowBuffer, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return buffer.data + row * buffer.vectors * 8 + column


@triton.jit
def moe_sort(routing: Routing, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """Finds the rows of one expert, with a program for each. It reads all ids twice, `BLOCK` at a time.

    Each place of a block gets a run of rows of its own, so that only one prefix sum is needed.
    """
    pdl_launch_dependents(PDL)
    expert, places = tl.program_id(0), routing.tokens.to(tl.int32) * routing.PADDED_K
    earlier, own = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    pdl_wait(PDL)
    for first in range(0, places, BLOCK):
        _, _, ids = load_pairs(routing, first + tl.arange(0, BLOCK))
        earlier, own = (
            earlier + ((ids >= 0) & (ids < expert)).to(tl.int32),
            own + (ids == expert).to(tl.int32),
        )
    start = tl.sum(earlier)
    tl.store(routing.extents + 2 * expert, start)
    tl.store(routing.extents + 2 * expert + 1, tl.sum(own))
    row = start + tl.cumsum(own, 0) - own
    for first in range(0, places, BLOCK):
        token, slot, ids = load_pairs(routing, first + tl.arange(0, BLOCK))
        tl.store(routing.positions + (token * routing.top_k.to(tl.int32) + slot), row, ids == expert)
        tl.store(routing.sources + row, token, ids == expert)
        row += (ids == expert).to(tl.int32)


@triton.jit
def load_pairs(routing: Routing, place: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens, slots and ids at some places of the padded [T, PADDED_K]. In the padding, the id is -1."""
    token, slot = place // routing.PADDED_K, place % routing.PADDED_K
    exists = (token < routing.tokens.to(tl.int32)) & (slot < routing.top_k.to(tl.int32))
    return token, slot, tl.load(pointers(routing.ids, token, slot), exists, -1)


@triton.jit
def slots_of_token(routing: Routing, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's rank among the slots whose expert is here, or else -1, and the number of those."""
    slot = tl.arange(0, routing.PADDED_K)
    ids = tl.load(pointers(routing.ids, token, slot), slot < routing.top_k, -1)
    is_here = ((ids >= 0) & (ids < routing.experts)).to(tl.int32)
    return tl.cumsum(is_here, 0) * is_here - 1, tl.sum(is_here)


@triton.jit
def rows_of_token(routing: Routing, token: tl.tensor) -> tl.tensor:
    slot = tl.arange(0, routing.PADDED_K)
    return tl.load(routing.positions + token * routing.top_k + slot, slot < routing.top_k)


@triton.jit
def pick(values: tl.tensor, rank: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The value of the slot with the wanted rank, or 0."""
    return tl.sum(tl.where(rank == wanted, values, 0))


@triton.jit
def moe_tables(routing: Routing, tables: tl.tuple) -> None:
    """Fills each class's table, in one program."""
    for n in tl.static_range(len(tables)):
        fill_table(tables[n], routing.extents, routing.experts, 256)


@triton.jit
def moe_combine(
    routing: Routing,
    weights: Matrix,
    source: RowBuffer,
    out: tl.tensor,
    vectors: tl.tensor,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums a token's rows with their weights, in a fixed order, with a program for `BLOCK` of its columns."""
    pdl_launch_dependents(PDL)
    blocks = tl.cdiv(vectors * VECTOR, BLOCK).to(tl.int32)
    token, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total, inside, slot = (
        tl.zeros([BLOCK], tl.float32),
        column < vectors * VECTOR,
        tl.arange(0, routing.PADDED_K),
    )
    pdl_wait(PDL)
    factors = tl.load(pointers(weights, token, slot), slot < routing.top_k).to(tl.float32)
    rows = rows_of_token(routing, token)
    rank, count = slots_of_token(routing, token)
    for first in range(0, count, IN_FLIGHT):
        for n in tl.static_range(IN_FLIGHT):
            row, factor = pick(rows, rank, first + n), pick(factors, rank, first + n)
            for split in tl.static_range(SPLITS):
                part = row_pointers(source, row + split * routing.tokens * routing.top_k, column)
                total += tl.load(part, inside & (first + n < count), 0.0).to(tl.float32) * factor
    tl.store(out + token * vectors * VECTOR + column, total, inside)
