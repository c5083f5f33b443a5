"""The consumer warpgroups of `kda_scan` and `kda_per_head`. Each carries half of a worker's states.

The two kernels differ only in two device functions, which return a new state:

    STEPS(state, pipeline, source, first, end, half, alone)
    HALF_STEP(state, pipeline, source, count, tile, own)

The first scans and releases the chunks with counts from `first` to `end`. The second scans only 16 tokens, of
the chunk whose values are in `tile` and whose place in scratch is `own`. `source` is whatever else they need.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States, record_state, snapshot_token
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, tile_of
from tilewright.kda.prefill.hopper.segments import (
    cells_of,
    end_segment,
    leave_state,
    next_stop,
    take_state,
    wants_halfway,
)
from tilewright.kda.prefill.hopper.step import clear_tail
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, WorkerSegment, index_of, segment_from
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pipeline import arrive, state_at, wait


@gluon.jit
def scan_segments(
    pipeline: ScanPipeline,
    STEPS: gl.constexpr,
    HALF_STEP: gl.constexpr,
    source: gl.tuple,
    form: Form,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    group: gl.tensor,
) -> None:
    duty = Duty(duty.worker, duty.phase, duty.half + group)
    count, step = gl.to_tensor(0), gl.where(group < workers.halves, 0, workers.steps)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        if segment.runs:
            state = take_state(states, handed, pass_, workers, duty, segment, WIDTH)
            state = scan_segment(
                state, count, pipeline, STEPS, HALF_STEP, source, form, states, workers, duty, segment
            )
            leave_state(states, handed, pass_, workers, duty, segment, state)
            count += segment.chunks
        end_segment(workers, duty, segment)


@gluon.jit
def scan_segment(
    state: gl.tensor,
    count: gl.tensor,
    pipeline: ScanPipeline,
    STEPS: gl.constexpr,
    HALF_STEP: gl.constexpr,
    source: gl.tuple,
    form: Form,
    states: States,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
) -> gl.tensor:
    """Scans a segment from one chunk that needs care to the next, so that the inner loop has no branch."""
    snapshot, whole, first = snapshot_token(states, segment.extent), segment.rows // CHUNK, gl.to_tensor(0)
    while first < segment.chunks:
        token, tile = first * CHUNK, tile_of(pipeline, count + first, duty.half)
        wait(pipeline.full, state_at(pipeline.full, count + first))
        if first == whole:
            clear_tail(tile, segment.rows - token)
            fence_async_shared()
            barrier()
        if segment.writes:
            record_state(states, segment.extent, cells_of(duty.half, segment, WIDTH), token, snapshot, state)
            if form.HALFWAY:
                if wants_halfway(states, segment, first, snapshot):
                    own = index_of(workers, duty.worker, segment.step + first)
                    halfway = HALF_STEP(state, pipeline, source, count + first, tile, own)
                    record_state(
                        states,
                        segment.extent,
                        cells_of(duty.half, segment, WIDTH),
                        token + CHUNK // 2,
                        snapshot,
                        halfway,
                    )
        end = gl.minimum(next_stop(states, segment, first, snapshot), gl.maximum(whole, first + 1))
        state = STEPS(state, pipeline, source, count + first, count + end, duty.half, workers.halves == 1)
        first = end
    return state


@gluon.jit
def release(pipeline: ScanPipeline, count: gl.tensor, alone: gl.tensor) -> None:
    """Says that this warpgroup has scanned a chunk. If it is `alone`, it also speaks for the other one."""
    place = state_at(pipeline.scanned, count)
    arrive(pipeline.scanned, place)
    mbarrier.arrive(pipeline.scanned.index(place.stage), pred=alone)
