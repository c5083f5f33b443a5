"""Moves chunks by TMA: inputs into shared memory, and outputs out of it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, tile_of
from tilewright.kda.prefill.hopper.sync_flags import STATE_READY, await_signal, set_limit
from tilewright.kda.prefill.hopper.work_table import MAP, WHOLE, Duty, Workers, WorkerSegment, segment_from
from tilewright.primitives.gluon import reinterpret, tma_load, tma_store
from tilewright.primitives.pipeline import release_previous, state_at, wait

TILE_BYTES = gl.constexpr(2 * CHUNK * WIDTH)


@gluon.jit
def load_chunk(
    tensor_map: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    loaded: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    """The map's axes are batch, head, slice of the channels, token and channel. Its box is a chunk."""
    WIDTH: gl.constexpr = tensor_map.block_shape[-1]
    LAYOUT: gl.constexpr = tensor_map.layout
    box = reinterpret(tile, tensor_map.dtype, [1, 1, DIM // WIDTH, CHUNK, WIDTH], LAYOUT)
    tma_load(tensor_map, [batch, head, 0, row, 0], loaded, box)


@gluon.jit
def first_value_row(duty: Duty, segment: WorkerSegment) -> gl.tensor:
    """A map is scanned without values. Its rows lie before v, where TMA gives zeros."""
    return gl.where(duty.phase == MAP, -segment.chunks * CHUNK, segment.row)


@gluon.jit
def load_values(
    pipeline: ScanPipeline,
    count: gl.tensor,
    v_map: gl.tensor,
    full: gl.shared_memory_descriptor,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
    row: gl.tensor,
    OTHER_BYTES: gl.constexpr,
) -> None:
    """Arrives at `full`, which then also waits for the `OTHER_BYTES` that the caller loads."""
    mbarrier.expect(full, OTHER_BYTES + TILE_BYTES, pred=workers.halves == 1)
    mbarrier.expect(full, OTHER_BYTES + 2 * TILE_BYTES, pred=workers.halves == 2)
    for half in range(duty.half, duty.half + workers.halves):
        column = segment.head * DIM + half * WIDTH
        tma_load(v_map, [row, column], full, tile_of(pipeline, count, half))


@gluon.jit
def store_chunks(
    pipeline: ScanPipeline,
    out_map: gl.tensor,
    out: gl.tensor,
    workers: Workers,
    duty: Duty,
    RING: gl.constexpr,
) -> None:
    """The storing warp: it writes each chunk's output, and if there is a `RING` says when that has room."""
    count, step, ring = gl.to_tensor(0), gl.to_tensor(0), workers.ring
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        if RING:
            if segment.runs & segment.handed_in & (duty.phase == WHOLE):
                report(workers, duty, 0)  # or preparation could wait for this worker, and starve that one
                for half in range(duty.half, duty.half + workers.halves):
                    await_signal(workers.sync_flags + STATE_READY + 2 * (duty.worker - 1) + half)
            report(workers, duty, segment.step + ring)
        for n in range(segment.chunks):
            if RING:
                wait(pipeline.full, state_at(pipeline.full, count))
                report(workers, duty, segment.step + n + 1 + ring)
            wait(pipeline.scanned, state_at(pipeline.scanned, count))
            if segment.writes:
                store_output(pipeline, count, out_map, out, workers, duty, segment, n)
            else:
                tma.store_wait(0)
            release_previous(pipeline.empty, state_at(pipeline.empty, count), count > 0)
            count += 1
    if RING:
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
