"""The scan: one CTA carries states through the sequences of one worker, or half of each state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States, record_state, snapshot_token
from tilewright.kda.intra_chunk.slices import CHUNK
from tilewright.kda.prefill.hopper.operands import WIDTH, SharedOperands
from tilewright.kda.prefill.hopper.segments import (
    cells_of,
    end_segment,
    leave_state,
    next_stop,
    take_state,
    wants_halfway,
)
from tilewright.kda.prefill.hopper.step import clear_tail, half_step, in_bfloat16, scan_chunk
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch, stage_of, targets_at
from tilewright.kda.prefill.hopper.streamed.stages import ScanPipeline, allocate_pipeline, tile_of
from tilewright.kda.prefill.hopper.streamed.transfers import load_chunks, store_chunks
from tilewright.kda.prefill.hopper.sync_flags import NEXT_WORKER
from tilewright.kda.prefill.hopper.work_table import (
    CLOSE,
    MAP,
    OPEN,
    WHOLE,
    Duty,
    Tables,
    Workers,
    WorkerSegment,
    index_of,
    load_workers,
    segment_from,
)
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pdl import pdl_wait
from tilewright.primitives.pipeline import state_at, wait


@gluon.jit
def kda_scan(
    operand_map: gl.tensor,
    v_map: gl.tensor,
    out_map: gl.tensor,
    scratch: Scratch,
    out: gl.tensor,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    tables: Tables,
    closes: gl.tensor,
) -> None:
    """Scans the chunks of one worker, with a CTA for each worker, or two if each takes half of the values.

    Two consumer warpgroups each carry 64 value channels of the state. They are partitions of their own, so
    that one's MMAs overlap the other's arithmetic. One producer warp loads chunks, and one more stores
    outputs. Where sequences are split, twice the CTAs take the phases `OPEN` and `MAP`, and a second launch
    `closes`. The host does not know how many CTAs have work, so the rest take no step.
    """
    if closes != 0:
        pdl_wait(True)
    # The other phases cannot wait, since preparation runs beside them. `sync_flags.py` says what orders them.
    drawn = gl.atomic_add(tables.sync_flags + NEXT_WORKER + closes, 1, sem="acquire")
    workers = load_workers(tables)
    half, drawn = drawn % (3 - workers.halves), drawn // (3 - workers.halves)
    if drawn >= workers.total * (workers.split + 1 - closes):
        pdl_wait(True)
        return
    opening = gl.where(workers.split == 0, WHOLE, gl.where(drawn < workers.total, OPEN, MAP))
    duty = Duty(drawn % workers.total, gl.where(closes != 0, CLOSE, opening), half)
    pipeline = allocate_pipeline(v_map)
    gl.warp_specialize(
        [
            (scan_segments, (pipeline, scratch, states, handed, pass_, workers, duty, gl.to_tensor(0))),
            (scan_segments, (pipeline, scratch, states, handed, pass_, workers, duty, gl.to_tensor(1))),
            (load_chunks, (pipeline, operand_map, v_map, states, workers, duty)),
            (store_chunks, (pipeline, out_map, out, workers, duty)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[216, 72, 72],
    )
    pdl_wait(True)  # what follows this kernel must also find preparation ended


@gluon.jit
def scan_segments(
    pipeline: ScanPipeline,
    scratch: Scratch,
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
            state = scan_segment(state, count, pipeline, scratch, states, workers, duty, segment)
            leave_state(states, handed, pass_, workers, duty, segment, state)
            count += segment.chunks
        end_segment(workers, duty, segment)


@gluon.jit
def scan_segment(
    state: gl.tensor,
    count: gl.tensor,
    pipeline: ScanPipeline,
    scratch: Scratch,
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
            if scratch.form.HALFWAY:
                if wants_halfway(states, segment, first, snapshot):
                    own = index_of(workers, duty.worker, segment.step + first)
                    chunk = operands_of(pipeline, scratch, count + first)
                    halfway = half_step(state, chunk, tile, targets_at(scratch, own, own))
                    record_state(
                        states,
                        segment.extent,
                        cells_of(duty.half, segment, WIDTH),
                        token + CHUNK // 2,
                        snapshot,
                        halfway,
                    )
        end = gl.minimum(next_stop(states, segment, first, snapshot), gl.maximum(whole, first + 1))
        state = scan_chunks(state, count + first, count + end, pipeline, scratch, workers, duty)
        first = end
    return state


@gluon.jit
def scan_chunks(
    state: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    pipeline: ScanPipeline,
    scratch: Scratch,
    workers: Workers,
    duty: Duty,
) -> gl.tensor:
    for count in range(first, end):
        chunk, tile = operands_of(pipeline, scratch, count), tile_of(pipeline, count, duty.half)
        wait(pipeline.full, state_at(pipeline.full, count))
        state = scan_chunk(state, chunk, in_bfloat16(tile), tile, True)
        barrier()
        scanned = pipeline.scanned.index(state_at(pipeline.scanned, count).stage)
        mbarrier.arrive(scanned)
        mbarrier.arrive(scanned, pred=workers.halves == 1)  # for the idle warpgroup
    return state


@gluon.jit
def operands_of(pipeline: ScanPipeline, scratch: Scratch, count: gl.tensor) -> SharedOperands:
    return stage_of(pipeline.operands, state_at(pipeline.operands, count).stage, scratch.form.SOLVE_PARTS)
