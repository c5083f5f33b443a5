"""Where a scan's state comes from and where it goes.

A program holds some rows of one head's transposed state, [V, K]. `Cells` says which.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.stages.sequences import Piece, Slab
from tilewright.kda.stages.strided import Strided, element


class Records(NamedTuple):
    """`tilewright.kda.problem.History`, for a kernel."""

    states: tl.tensor
    first: tl.tensor
    entries: tl.int64
    spacing: tl.int64


class States(NamedTuple):
    initial: Strided | None
    """Its axes are [sequence, head, K, V] or [sequence, head, V, K]."""
    final: tl.tensor | None
    history: Records | None
    scratch: tl.tensor
    carry_offset: tl.int64
    """In float32s from the start of scratch: two states that take turns between slabs."""
    heads: tl.int64
    K: tl.constexpr
    V: tl.constexpr
    V_FIRST: tl.constexpr


class Cells(NamedTuple):
    head: tl.tensor
    value: tl.tensor
    """A column of indices."""
    key: tl.tensor
    """A row of indices."""


@triton.jit
def load_state(states: States, slab: Slab, piece: Piece, cells: Cells) -> tl.tensor:
    exists = within(states, cells)
    if piece.done > 0:
        state = tl.load(dense(states, carry(states), 1 - slab.parity, cells), mask=exists, other=0.0)
    elif states.initial is None:
        state = tl.where(exists, 0.0, 0.0)
    else:
        if states.V_FIRST:
            source = element(states.initial, piece.sequence, cells.head, cells.value, cells.key)
        else:
            source = element(states.initial, piece.sequence, cells.head, cells.key, cells.value)
        state = tl.load(source, mask=exists, other=0.0).to(tl.float32)
    return state


@triton.jit
def store_state(states: States, slab: Slab, piece: Piece, cells: Cells, state: tl.tensor) -> None:
    if not piece.closes:
        tl.store(dense(states, carry(states), slab.parity, cells), state, mask=within(states, cells))
    elif states.final is not None:
        tl.store(dense(states, states.final, piece.sequence, cells), state, mask=within(states, cells))


@triton.jit
def record_state(states: States, piece: Piece, cells: Cells, offset: tl.tensor, state: tl.tensor) -> None:
    """Adds the state that enters the piece's `offset`-th token to the history, if it belongs there."""
    history = states.history
    if history is not None:
        position, spacing = (piece.done + offset).to(tl.int32), history.spacing.to(tl.int32)
        if (position % spacing == 0) & (piece.span.start + offset < piece.span.end):
            entry = tl.load(history.first + piece.sequence) + position // spacing
            if (entry >= 0) & (entry < history.entries):
                tl.store(dense(states, history.states, entry, cells), state, mask=within(states, cells))


@triton.jit
def within(states: States, cells: Cells) -> tl.tensor:
    return (cells.value < states.V) & (cells.key < states.K)


@triton.jit
def carry(states: States) -> tl.tensor:
    return states.scratch.to(tl.pointer_type(tl.float32)) + states.carry_offset


@triton.jit
def dense(states: States, base: tl.tensor, entry: tl.tensor, cells: Cells) -> tl.tensor:
    """Pointers into a contiguous array of states."""
    matrix = base + (entry * states.heads + cells.head).to(tl.int64) * (states.K * states.V)
    if states.V_FIRST:
        return matrix + (cells.value * states.K + cells.key)
    else:
        return matrix + (cells.key * states.V + cells.value)
