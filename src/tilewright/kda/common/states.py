"""Where a sequence's state comes from and where it goes.

A program holds some rows of one head's transposed state, [V, K]. `Cells` says which.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda import problem
from tilewright.kda.common.segments import WorkspacePass
from tilewright.primitives.varlen import Segment

SNAPSHOT_STEP = tl.constexpr(problem.SNAPSHOT_STEP)


class Pitches(NamedTuple):
    """Strides of an array of states. Those within a matrix depend on no length, so they are constants."""

    entry: tl.int64
    """The stride between entries.

    It counts vectors, as `head` does, so the compiler knows the access width.
    """
    head: tl.int64
    VECTOR: tl.constexpr
    VALUE: tl.constexpr
    KEY: tl.constexpr


class StateArray(NamedTuple):
    data: tl.tensor
    pitches: Pitches


class Snapshots(NamedTuple):
    states: StateArray
    offsets: tl.tensor


class SnapshotRows(NamedTuple):
    """Each sequence's row, in an array that has `total`."""

    indices: tl.tensor
    total: tl.int64


class Records(NamedTuple):
    """The state that enters every `spacing`-th token. A sequence's entries start at its `first`."""

    states: StateArray
    first: tl.tensor
    entries: tl.int64
    spacing: tl.int64


class Carry(NamedTuple):
    """Two float32 states after the operands in scratch, which workspace passes write alternately."""

    scratch: tl.tensor
    offset: tl.int64
    """The states' offset in scratch, counted in vectors."""
    pitches: Pitches


class States(NamedTuple):
    initial: StateArray | None
    has_initial: tl.tensor | None
    final: StateArray | None
    snapshots: Snapshots | None
    snapshot_rows: SnapshotRows | None
    """It is apart from `snapshots`, since Triton 3.6 cannot compare a tuple that holds None with None."""
    history: Records | None
    carry: Carry | None
    POOLED: tl.constexpr
    """Whether `final` is `initial`."""
    K: tl.constexpr
    V: tl.constexpr


class Cells(NamedTuple):
    head: tl.tensor
    value: tl.tensor
    """A column of indices."""
    key: tl.tensor
    """A row of indices."""


@triton.jit
def open_state(states: States, segment: Segment, cells: Cells) -> tl.tensor:
    """The state before a sequence's first token."""
    exists = within(states, cells)
    if states.initial is None:
        return tl.where(exists, 0.0, 0.0)
    else:
        if states.has_initial is not None:
            exists &= tl.load(states.has_initial + segment.sequence) != 0
        return tl.load(pointers(states.initial, segment.slot, cells), exists, 0.0).to(tl.float32)


@triton.jit
def close_state(states: States, segment: Segment, cells: Cells, state: tl.tensor) -> None:
    """Stores the state after a sequence's last token, and settles a snapshot that the scan never reached."""
    if states.final is not None:
        changed = within(states, cells)
        if states.POOLED:
            # Servers pad graphs with empty sequences that name a live slot. Those must not race for it.
            unchanged = segment.length == 0
            if states.has_initial is not None:
                unchanged &= tl.load(states.has_initial + segment.sequence) != 0
            changed &= ~unchanged
        tl.store(pointers(states.final, segment.slot, cells), state, changed)
    if states.snapshots is not None:
        offset = tl.load(states.snapshots.offsets + segment.sequence)
        aligned = offset % SNAPSHOT_STEP == 0
        if (offset >= segment.length) | ((offset >= 0) & ~aligned):
            snapshot = tl.where((offset == segment.length) & aligned, state, float("nan"))
            store_snapshot(states, states.snapshots.states, segment, cells, snapshot)


@triton.jit
def store_snapshot(
    states: States, array: StateArray, segment: Segment, cells: Cells, state: tl.tensor
) -> None:
    row, exists = segment.sequence, within(states, cells)
    if states.snapshot_rows is not None:
        row = tl.load(states.snapshot_rows.indices + segment.sequence).to(tl.int64)
        exists &= (row >= 0) & (row < states.snapshot_rows.total)
    tl.store(pointers(array, row, cells), state, exists)


@triton.jit
def load_state(states: States, pass_: WorkspacePass, segment: Segment, cells: Cells) -> tl.tensor:
    """The state before a segment."""
    if segment.done > 0:
        state = tl.load(carried(states.carry, 1 - pass_.parity, cells), within(states, cells), 0.0)
    else:
        state = open_state(states, segment, cells)
    return state


@triton.jit
def store_state(
    states: States, pass_: WorkspacePass, segment: Segment, cells: Cells, state: tl.tensor
) -> None:
    """Hands on the state after a segment."""
    if segment.done + (segment.span.end - segment.span.start) < segment.length:
        tl.store(carried(states.carry, pass_.parity, cells), state, within(states, cells))
    else:
        close_state(states, segment, cells, state)


@triton.jit
def snapshot_token(states: States, segment: Segment) -> tl.tensor:
    """The token of the segment whose entering state is the snapshot. If there is none, no token's index."""
    if states.snapshots is None:
        return -1
    else:
        offset = tl.load(states.snapshots.offsets + segment.sequence)
        return tl.where((offset >= 0) & (offset < segment.length), offset - segment.done, -1).to(tl.int32)


@triton.jit
def record_state(
    states: States, segment: Segment, cells: Cells, token: tl.tensor, snapshot: tl.tensor, state: tl.tensor
) -> None:
    """Keeps the state that enters the segment's `token`, if the snapshot or the history wants it."""
    if states.snapshots is not None:
        if token == snapshot:
            store_snapshot(states, states.snapshots.states, segment, cells, state)
    history = states.history
    if history is not None:
        position, spacing = (segment.done + token).to(tl.int32), history.spacing.to(tl.int32)
        if (position % spacing == 0) & (position < segment.length):
            entry = tl.load(history.first + segment.sequence) + position // spacing
            if (entry >= 0) & (entry < history.entries):
                tl.store(pointers(history.states, entry, cells), state, within(states, cells))


@triton.jit
def is_recorded(states: States, segment: Segment, position: tl.tensor) -> tl.tensor:
    """Whether `record_state` may want the state that enters this token of the sequence."""
    wanted = position < 0
    if states.snapshots is not None:
        wanted |= tl.load(states.snapshots.offsets + segment.sequence) == position
    if states.history is not None:
        wanted |= position % states.history.spacing == 0
    return wanted & (position < segment.length)


@triton.jit
def next_record(states: States, segment: Segment, token: tl.tensor, snapshot: tl.tensor) -> tl.tensor:
    """The first token at least 16 after `token` whose state `record_state` may want."""
    following = tl.where(snapshot >= token + SNAPSHOT_STEP, snapshot, (1 << 31) - 1)
    if states.history is not None:
        spacing = states.history.spacing.to(tl.int32)
        following = tl.minimum(following, spacing + token - (segment.done + token).to(tl.int32) % spacing)
    return following


@triton.jit
def within(states: States, cells: Cells) -> tl.tensor:
    return (cells.value < states.V) & (cells.key < states.K)


@triton.jit
def carried(carry: Carry, parity: tl.tensor, cells: Cells) -> tl.tensor:
    data = carry.scratch + carry.offset * carry.pitches.VECTOR
    return pointers(StateArray(data, carry.pitches), parity, cells)


@triton.jit
def pointers(array: StateArray, entry: tl.tensor, cells: Cells) -> tl.tensor:
    p = array.pitches
    matrix = array.data + (entry * p.entry + cells.head * p.head) * p.VECTOR
    return matrix + (cells.value.to(tl.int64) * p.VALUE + cells.key.to(tl.int64) * p.KEY)
