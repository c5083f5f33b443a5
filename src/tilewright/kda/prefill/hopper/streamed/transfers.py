"""The scan's two other warps: one loads a worker's chunks into the pipeline, and one stores the outputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.segments import prefetch_state
from tilewright.kda.prefill.hopper.streamed.scratch import STAGE_BYTES, image_of
from tilewright.kda.prefill.hopper.streamed.stages import OPERAND_STAGES, TOKEN_STAGES, ScanPipeline, tile_of
from tilewright.kda.prefill.hopper.sync_flags import (
    PREPARED,
    STATE_READY,
    Outlook,
    await_chunk,
    await_signal,
    set_limit,
)
from tilewright.kda.prefill.hopper.work_table import (
    MAP,
    WHOLE,
    Duty,
    Workers,
    WorkerSegment,
    index_of,
    segment_from,
)
from tilewright.primitives.gluon import pinned, tma_load, tma_store
from tilewright.primitives.pipeline import (
    release_previous,
    state_at,
    wait,
)

TILE_BYTES = gl.constexpr(2 * CHUNK * WIDTH)


@gluon.jit
def load_chunks(
    pipeline: ScanPipeline,
    operand_map: gl.tensor,
    v_map: gl.tensor,
    states: States,
    workers: Workers,
    duty: Duty,
) -> None:
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        if segment.runs & (segment.extent.done == 0):
            prefetch_state(states, segment.extent.slot, segment.head, 1)
        outlook = Outlook(gl.cast(0, gl.uint32), gl.cast(0, gl.uint32))
        own, ring_step = index_of(workers, duty.worker, segment.step), segment.step % workers.ring
        row = gl.where(duty.phase == MAP, -segment.chunks * CHUNK, segment.row)  # before v, TMA gives zeros
        last = own + segment.chunks - 1
        while own <= last:
            full = pipeline.full.index(state_at(pipeline.full, count).stage)
            wait(pipeline.empty, state_at(pipeline.empty, count - TOKEN_STAGES))
            mbarrier.expect(full, STAGE_BYTES + TILE_BYTES, pred=workers.halves == 1)
            mbarrier.expect(full, STAGE_BYTES + 2 * TILE_BYTES, pred=workers.halves == 2)
            for half in range(duty.half, duty.half + workers.halves):
                column = segment.head * DIM + half * WIDTH
                tma_load(v_map, [row, column], full, tile_of(pipeline, count, half))
            outlook = await_chunk(outlook, workers.sync_flags + PREPARED + pinned(own), last - own)
            chunk_index = gl.where(outlook.in_ring & 1 != 0, index_of(workers, duty.worker, ring_step), own)
            wait(pipeline.scanned, state_at(pipeline.scanned, count - OPERAND_STAGES))
            image = image_of(pipeline.operands, state_at(pipeline.operands, count).stage)
            tma_load(operand_map, [chunk_index, 0, 0], full, image)
            count, own, row = count + 1, own + 1, row + CHUNK
            ring_step = gl.where(ring_step == workers.ring - 1, 0, ring_step + 1)


@gluon.jit
def store_chunks(
    pipeline: ScanPipeline, out_map: gl.tensor, out: gl.tensor, workers: Workers, duty: Duty
) -> None:
    """The storing warp: it writes each chunk's output, and tells preparation when the ring has room."""
    count, step, ring = gl.to_tensor(0), gl.to_tensor(0), workers.ring
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        if segment.runs & segment.handed_in & (duty.phase == WHOLE):
            report(workers, duty, 0)  # or preparation could wait for this worker, and starve that one
            for half in range(duty.half, duty.half + workers.halves):
                await_signal(workers.sync_flags + STATE_READY + 2 * (duty.worker - 1) + half)
        report(workers, duty, segment.step + ring)
        for n in range(segment.chunks):
            wait(pipeline.full, state_at(pipeline.full, count))
            report(workers, duty, segment.step + n + 1 + ring)
            wait(pipeline.scanned, state_at(pipeline.scanned, count))
            if segment.writes:
                store_output(pipeline, count, out_map, out, workers, duty, segment, n)
            else:
                tma.store_wait(0)
            release_previous(pipeline.empty, state_at(pipeline.empty, count), count > 0)
            count += 1
    report(workers, duty, 0)
    tma.store_wait(0)


@gluon.jit
def report(workers: Workers, duty: Duty, limit: gl.tensor) -> None:
    """Publishes the ring's limit. Other phases read a chunk more than once, so they use no ring."""
    if duty.phase == WHOLE:
        set_limit(workers.sync_flags, duty.worker, duty.half, limit)
        if workers.halves == 2:
            set_limit(workers.sync_flags, duty.worker, 1, limit)


@gluon.jit
def store_output(
    pipeline: ScanPipeline,
    count: gl.tensor,
    out_map: gl.tensor,
    out: gl.tensor,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
    n: gl.tensor,
) -> None:
    """Starts to store a chunk's output. On return, all earlier chunks' stores have left shared memory."""
    row, rows = segment.row + n * CHUNK, segment.rows - n * CHUNK
    fence_async_shared()  # here, it is off the scan's critical path
    for half in range(duty.half, duty.half + workers.halves):
        tile, column = tile_of(pipeline, count, half), segment.head * DIM + half * WIDTH
        if rows >= CHUNK:
            tma_store(out_map, [row, column], tile)
        else:
            store_tail(tile, out + row * workers.heads * DIM + column, workers.heads * DIM, rows)
    if rows < CHUNK:
        tma.store_wait(0)
    elif workers.halves == 1:
        tma.store_wait(1)
    else:
        tma.store_wait(2)


@gluon.jit
def store_tail(
    tile: gl.shared_memory_descriptor, target: gl.tensor, pitch: gl.tensor, rows: gl.tensor
) -> None:
    """TMA would store the whole tile, over the start of the next sequence."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0])
    value = gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    for first in gl.static_range(0, CHUNK, 8):
        if first < rows:
            row = first + gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None]
            gl.store(target + row * pitch + value, tile.slice(first, 8).load(layout), mask=row < rows)
