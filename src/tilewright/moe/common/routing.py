"""Sorts the pairs by expert, gathers their rows of x, and at the end sums each token's rows.

Nothing uses atomics, and no id outside the experts is ever used as an index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.gemm.common.operands import OperandArguments, load_tile
from tilewright.gemm.hopper.activations import permute
from tilewright.moe.common.work import fill_table
from tilewright.primitives.matrices import Matrix, pointers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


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
    SLOTS: tl.constexpr
    """The experts of a token that are read at a time."""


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
    """Finds the rows of one expert, with a program for each. It reads all ids twice, `BLOCK` at a time."""
    pdl_launch_dependents(PDL)
    expert, places = tl.program_id(0), routing.tokens.to(tl.int32) * routing.PADDED_K
    pdl_wait(PDL)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, places, BLOCK):
        _, _, ids = load_pairs(routing, first + tl.arange(0, BLOCK))
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    start, rows = tl.sum(earlier), tl.cast(0, tl.int32)
    for first in range(0, places, BLOCK):
        token, slot, ids = load_pairs(routing, first + tl.arange(0, BLOCK))
        own = (ids == expert).to(tl.int32)
        row = start + rows + tl.cumsum(own, 0) - 1
        tl.store(routing.positions + (token * routing.top_k.to(tl.int32) + slot), row, ids == expert)
        tl.store(routing.sources + row, token, ids == expert)
        rows += tl.sum(own)
    tl.store(routing.extents + 2 * expert, start)
    tl.store(routing.extents + 2 * expert + 1, rows)


@triton.jit
def load_pairs(routing: Routing, place: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tokens, slots and ids at some places of the padded [T, PADDED_K]. In the padding, the id is -1."""
    token, slot = place // routing.PADDED_K, place % routing.PADDED_K
    exists = (token < routing.tokens.to(tl.int32)) & (slot < routing.top_k.to(tl.int32))
    return token, slot, tl.load(pointers(routing.ids, token, slot), exists, -1)


@triton.jit
def rows_of_token(
    routing: Routing, token: tl.tensor, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Columns of some of a token's slots, of their rows, and of whether they have one."""
    slot = first + tl.arange(0, routing.SLOTS)[:, None]
    ids = tl.load(pointers(routing.ids, token, slot), slot < routing.top_k, -1)
    row = tl.load(routing.positions + token * routing.top_k + slot, slot < routing.top_k)
    return slot, row, (ids >= 0) & (ids < routing.experts)


@triton.jit
def moe_tables(routing: Routing, tables: tl.tuple) -> None:
    """Fills each class's table, in one program."""
    for n in tl.static_range(len(tables)):
        fill_table(tables[n], routing.extents, routing.experts, 256)


@triton.jit
def moe_gather(
    routing: Routing,
    tables: tl.tuple,
    x: OperandArguments,
    target: RowBuffer,
    BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Copies a token to its rows, in the order along K that a weight of this `FORMAT` wants.

    The first program fills the tables. Each other takes `BLOCK` columns of one token.
    """
    pdl_launch_dependents(True)
    pdl_wait(True)
    if tl.program_id(0) == 0:
        moe_tables(routing, tables)
    else:
        blocks = tl.cdiv(target.vectors * 8, BLOCK).to(tl.int32)
        token, block = (tl.program_id(0) - 1) // blocks, (tl.program_id(0) - 1) % blocks
        tile = load_tile(x, token + tl.arange(0, 1)[:, None], block, BLOCK).to(target.data.dtype.element_ty)
        if FORMAT != "plain":
            tile = permute(tile, SLICE, FORMAT)
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        for first in range(0, routing.top_k.to(tl.int32), routing.SLOTS):
            _, row, is_here = rows_of_token(routing, token, first)
            tl.store(row_pointers(target, row, column), tile, is_here & (column < target.vectors * 8))


@triton.jit
def moe_combine(
    routing: Routing,
    weights: Matrix,
    source: RowBuffer,
    out: tl.tensor,
    vectors: tl.tensor,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sums a token's rows with their weights, in a fixed order, with a program for `BLOCK` of its columns."""
    pdl_launch_dependents(PDL)
    blocks = tl.cdiv(vectors * VECTOR, BLOCK).to(tl.int32)
    token, column = (
        tl.program_id(0) // blocks,
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :],
    )
    total, inside = tl.zeros([1, BLOCK], tl.float32), column < vectors * VECTOR
    pdl_wait(PDL)
    for first in range(0, routing.top_k.to(tl.int32), routing.SLOTS):
        slot, row, is_here = rows_of_token(routing, token, first)
        weight = tl.load(pointers(weights, token, slot), slot < routing.top_k).to(tl.float32)
        outputs = tl.load(row_pointers(source, row, column), is_here & inside, 0.0).to(tl.float32)
        total += tl.sum(outputs * tl.where(is_here, weight, 0.0), 0, keep_dims=True)
    tl.store(out + token * vectors * VECTOR + column, total, inside)
