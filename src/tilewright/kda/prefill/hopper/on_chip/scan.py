"""The warpgroup that scans a worker's chunks. It holds both halves of the state, and steps them in turn."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States, record_state, snapshot_token
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.on_chip.stages import (
    VALUES_SHARED,
    Barriers,
    Stages,
    operands_in,
    targets_in,
)
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.segments import (
    cells_of,
    end_segment,
    leave_state,
    next_stop,
    take_state,
    wants_halfway,
)
from tilewright.kda.prefill.hopper.step import STATE, half_step, scan_chunk
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, WorkerSegment, segment_from
from tilewright.primitives.gluon import barrier, late_zero, pinned, reinterpret
from tilewright.primitives.pipeline import arrive, state_at, wait
from tilewright.primitives.warp_matrices import renamed

OUTPUT_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def scan_segments(
    stages: Stages,
    barriers: Barriers,
    out: gl.tensor,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    form: Form,
) -> None:
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        if segment.runs:
            state = take_state(states, handed, pass_, workers, duty, segment, DIM)
            snapshot, first = snapshot_token(states, segment.extent), gl.to_tensor(0)
            while first < segment.chunks:
                record_state(
                    states, segment.extent, cells_of(0, segment, DIM), first * CHUNK, snapshot, state
                )
                if form.HALFWAY:
                    if wants_halfway(states, segment, first, snapshot):
                        wait(barriers.solved, state_at(barriers.solved, count + first))
                        stage = state_at(barriers.solved, count + first).stage
                        record_halfway(
                            state,
                            stages,
                            stage,
                            states,
                            handed,
                            duty.worker,
                            segment,
                            first * CHUNK,
                            snapshot,
                            form,
                        )
                end = next_stop(states, segment, first, snapshot)
                state = scan_chunks(state, first, end, count, stages, barriers, out, workers, segment, form)
                first = end
            leave_state(states, handed, pass_, workers, duty, segment, state)
            count += segment.chunks
        end_segment(workers, duty, segment)


@gluon.jit
def scan_chunks(
    state: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    count: gl.tensor,
    stages: Stages,
    barriers: Barriers,
    out: gl.tensor,
    workers: Workers,
    segment: WorkerSegment,
    form: Form,
) -> gl.tensor:
    upper, lower = halves_of(state)
    for n in range(first, end):
        place = state_at(barriers.solved, count + n)
        wait(barriers.solved, place)
        upper = step_half(upper, stages, place.stage, 0, form)
        # Without the zero, ptxas keeps every descriptor of the first half in a register for the second.
        lower = step_half(lower, stages, place.stage + late_zero().to(gl.int32, bitcast=True), 1, form)
        barrier()
        output = stages.v.index(place.stage).load(OUTPUT_ROWS)
        fence_async_shared()  # TMA overwrites the stage next
        arrive(barriers.scanned, place)
        store_output(output, out, workers, segment, n)
    return renamed(gl.join(upper, lower).permute(2, 0, 1).reshape(DIM, DIM), STATE)


@gluon.jit
def step_half(
    state: gl.tensor, stages: Stages, stage: gl.tensor, HALF: gl.constexpr, form: Form
) -> gl.tensor:
    chunk, tile = operands_in(stages, stage, form), stages.v.index(stage)
    output = tile.slice(HALF * WIDTH, WIDTH, dim=1)
    return scan_chunk(state, chunk, values_of(tile, HALF), output, False)


@gluon.jit
def halves_of(state: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    upper, lower = state.reshape(2, WIDTH, DIM).permute(1, 2, 0).split()
    return renamed(upper, STATE), renamed(lower, STATE)


@gluon.jit
def values_of(tile: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return reinterpret(tile, gl.bfloat16, [CHUNK, DIM], VALUES_SHARED).slice(HALF * WIDTH, WIDTH, dim=1)


@gluon.jit
def store_output(
    output: gl.tensor, out: gl.tensor, workers: Workers, segment: WorkerSegment, n: gl.tensor
) -> None:
    row = pinned(gl.arange(0, CHUNK, gl.SliceLayout(1, OUTPUT_ROWS)))[:, None]
    value = gl.arange(0, DIM, gl.SliceLayout(0, OUTPUT_ROWS))[None, :]
    first = out + ((segment.row + n * CHUNK) * workers.heads + segment.head) * DIM
    gl.store(first + (row * workers.heads.to(gl.int32) * DIM + value), output, row < segment.rows - n * CHUNK)


@gluon.jit
def record_halfway(
    state: gl.tensor,
    stages: Stages,
    stage: gl.tensor,
    states: States,
    handed: gl.tensor,
    worker: gl.tensor,
    segment: WorkerSegment,
    token: gl.tensor,
    snapshot: gl.tensor,
    form: Form,
) -> None:
    chunk, targets = operands_in(stages, stage, form), targets_in(stages, stage, handed, worker)
    parts = halves_of(state)
    for half in gl.static_range(2):
        halfway = half_step(parts[half], chunk, values_of(stages.v.index(stage), half), targets)
        record_state(
            states, segment.extent, cells_of(half, segment, WIDTH), token + CHUNK // 2, snapshot, halfway
        )
