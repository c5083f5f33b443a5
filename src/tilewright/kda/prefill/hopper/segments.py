"""What a scan does between its runs of steps: it takes a segment's state, records it, and leaves it.

A warpgroup has `VALUES` rows of the transposed state, which are one half of it or both.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import (
    Cells,
    States,
    load_state,
    next_record,
    pointers,
    store_state,
)
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.step import STATE
from tilewright.kda.prefill.hopper.sync_flags import SPANNED, STATE_READY, await_signal, signal
from tilewright.kda.prefill.hopper.work_table import CLOSE, MAP, WHOLE, Duty, Workers, WorkerSegment
from tilewright.primitives.gluon import barrier, pinned, prefetch


@triton.jit
def handed_state(handed: tl.tensor, worker: tl.tensor, value: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The state that a worker hands on, [V, K]. The matrix of its map follows, as rows DIM and on."""
    return handed + worker * (2 * DIM * DIM) + (value * DIM + key)


@gluon.jit
def cells_of(half: gl.tensor, segment: WorkerSegment, VALUES: gl.constexpr) -> Cells:
    value, key = gl.arange(0, VALUES, gl.SliceLayout(1, STATE)), gl.arange(0, DIM, gl.SliceLayout(0, STATE))
    return Cells(segment.head, half * WIDTH + pinned(value)[:, None], key[None, :])


@gluon.jit
def take_state(
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
    VALUES: gl.constexpr,
) -> gl.tensor:
    cells = cells_of(duty.half, segment, VALUES)
    if segment.handed_in:
        state = gl.where((duty.phase == MAP) & (cells.value == cells.key), 1.0, 0.0)
        if segment.writes:
            await_signal(ready_flag(workers, duty) - 2)
            state = gl.load(handed_state(handed, duty.worker - 1, cells.value, cells.key))
    else:
        state = load_state(states, pass_, segment.extent, cells)
    return state


@gluon.jit
def leave_state(
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
    state: gl.tensor,
) -> None:
    cells = cells_of(duty.half, segment, state.shape[0])
    if not segment.handed_on:
        store_state(states, pass_, segment.extent, cells, state)
    elif gl.load(ready_flag(workers, duty)) == 0:  # or the composed maps have given it already
        row = gl.where(duty.phase == MAP, DIM, 0) + cells.value
        gl.store(handed_state(handed, duty.worker, row, cells.key), state)
        gl.store(workers.sync_flags + SPANNED + duty.worker, segment.handed_in.to(gl.int32))


@gluon.jit
def end_segment(workers: Workers, duty: Duty, segment: WorkerSegment) -> None:
    """Lets the next worker take the state, whether or not there is one. So no boundaries can cause a hang."""
    if (segment.step == 0) & ((duty.phase == WHOLE) | (duty.phase == CLOSE)):
        barrier()
        signal(ready_flag(workers, duty), 1)


@gluon.jit
def ready_flag(workers: Workers, duty: Duty) -> gl.tensor:
    return workers.sync_flags + STATE_READY + 2 * duty.worker + duty.half


@gluon.jit
def wants_halfway(states: States, segment: WorkerSegment, chunk: gl.tensor, snapshot: gl.tensor) -> gl.tensor:
    middle = chunk * CHUNK + CHUNK // 2
    return (next_record(states, segment.extent, chunk * CHUNK, snapshot) == middle) & (middle < segment.rows)


@gluon.jit
def next_stop(states: States, segment: WorkerSegment, chunk: gl.tensor, snapshot: gl.tensor) -> gl.tensor:
    """The segment's next chunk in which a state may be recorded, or else its end."""
    recorded = next_record(states, segment.extent, chunk * CHUNK + CHUNK // 2, snapshot) // CHUNK
    return gl.minimum(recorded, segment.chunks)


@gluon.jit
def prefetch_state(states: States, slot: gl.tensor, head: gl.tensor, WARPS: gl.constexpr) -> None:
    """Prefetches a sequence's initial state to L2, while the segment before is still being scanned."""
    if states.initial is not None:
        layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [WARPS, 1], [1, 0])
        column = 32 * gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :]
        for first in range(0, DIM, 8 * WARPS):
            row = first + gl.arange(0, 8 * WARPS, gl.SliceLayout(1, layout))[:, None]
            if states.initial.pitches.KEY == 1:
                prefetch(pointers(states.initial, slot, Cells(head, row, column)))
            else:
                prefetch(pointers(states.initial, slot, Cells(head, column, row)))
