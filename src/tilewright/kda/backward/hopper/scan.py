"""The kernel of both scans. One CTA carries a state, or its gradient, through one sequence of one head."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)

from tilewright.kda.backward.arguments import Heads
from tilewright.kda.backward.hopper import plan, steps
from tilewright.kda.backward.hopper.factors import BLOCK
from tilewright.kda.common.states import Cells, States, close_state, open_state
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.consumers import release
from tilewright.kda.prefill.hopper.operands import WIDTH, SharedOperands
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, allocate_pipeline, tile_of
from tilewright.kda.prefill.hopper.step import STATE, as_left, clear_tail
from tilewright.kda.prefill.hopper.streamed.scratch import (
    IMAGE,
    IMAGE_ROW,
    SQUARES_AT,
    STAGE_BYTES,
    WIDE_BYTES,
    allocate_images,
    image_of,
    stage_of,
    view,
)
from tilewright.kda.prefill.hopper.transfers import TILE_BYTES, load_chunk, store_tail
from tilewright.primitives.gluon import barrier, reinterpret, tma_load, tma_store
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import allocate_stages, arrive, state_at, wait
from tilewright.primitives.varlen import Segment, Sequences, whole_sequence

OPERAND_STAGES, TOKEN_STAGES = gl.constexpr(4), gl.constexpr(8)
STATE_ROWS = gl.constexpr(plan.STATE_ROWS)


class ScanForm(NamedTuple):
    REVERSE: gl.constexpr
    PER_HEAD: gl.constexpr
    SOLVE_PARTS: gl.constexpr


class ScanSizes(NamedTuple):
    value_heads: gl.int64
    group: gl.int64
    halves: gl.int64
    """The halves of a state that one CTA carries."""
    stores: gl.int64
    """0 if only the state at the scan's end is wanted."""


class ScanDuty(NamedTuple):
    """A CTA's share of the work, in 32 bits."""

    head: gl.tensor
    half: gl.tensor
    halves: gl.tensor
    batch: gl.tensor
    start: gl.tensor
    rows: gl.tensor
    chunks: gl.tensor
    """Those of whole blocks, so an even number."""
    first_record: gl.tensor
    record_pitch: gl.tensor


@gluon.jit
def kda_hopper_backward_scan(
    operand_map: gl.tensor,
    q_map: gl.tensor,
    k_map: gl.tensor,
    in_map: gl.tensor,
    out_map: gl.tensor,
    state_map: gl.tensor,
    out: gl.tensor,
    states: States,
    sequences: Sequences,
    heads: Heads,
    sizes: ScanSizes,
    form: ScanForm,
) -> None:
    """Scans a sequence, with a CTA for each sequence and head, or two if each takes half of the values.

    The warps have the roles that they have in `kda_scan`. The reverse scan starts by PDL, and reads its
    operands without waiting. That is ordered: the forward scan is an ordinary launch, which starts only once
    preparation has completed, and writes nothing that the reverse one reads.
    """
    pdl_launch_dependents(True)
    segment, duty = find_duty(sequences, heads, sizes)
    pipeline = allocate_pipeline(allocate_images(OPERAND_STAGES), out_map, TOKEN_STAGES, 1)
    kept = allocate_stages(state_map, 2)
    gl.warp_specialize(
        [
            (consume, (pipeline, kept, states, segment, duty, gl.to_tensor(0), form)),
            (consume, (pipeline, kept, states, segment, duty, gl.to_tensor(1), form)),
            (load_chunks, (pipeline, operand_map, q_map, k_map, in_map, duty, sizes, form)),
            (store_chunks, (pipeline, kept, out_map, state_map, out, sequences.tokens, duty, sizes, form)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[216, 72, 72],
    )
    if gl.program_id(0) == gl.num_programs(0) - 1:
        pdl_wait(True)  # the next kernel waits only for this one, and needs both scans


@gluon.jit
def find_duty(sequences: Sequences, heads: Heads, sizes: ScanSizes) -> tuple[Segment, ScanDuty]:
    size, halves = heads.size.to(gl.int32), sizes.halves.to(gl.int32)
    rest, half = gl.program_id(0) // (3 - halves), gl.program_id(0) % (3 - halves)
    segment = whole_sequence(sequences, (rest // size).to(gl.int64), BLOCK)
    span, rows = segment.span, segment.length.to(gl.int32)
    return segment, ScanDuty(
        head=heads.first.to(gl.int32) + rest % size,
        half=half,
        halves=halves,
        batch=span.batch.to(gl.int32),
        start=span.start.to(gl.int32),
        rows=rows,
        chunks=2 * gl.cdiv(rows, BLOCK),
        first_record=span.chunk_index.to(gl.int32) * size + rest % size,
        record_pitch=size,
    )


@gluon.jit
def nth_chunk(duty: ScanDuty, count: gl.tensor, form: ScanForm) -> tuple[gl.tensor, gl.tensor]:
    """The chunk of the `count`-th step, and its block's record. Even steps always open blocks."""
    chunk = duty.chunks - 1 - count if form.REVERSE else count
    return chunk, duty.first_record + chunk // 2 * duty.record_pitch


@gluon.jit
def consume(
    pipeline: ScanPipeline,
    kept: gl.shared_memory_descriptor,
    states: States,
    segment: Segment,
    duty: ScanDuty,
    group: gl.tensor,
    form: ScanForm,
) -> None:
    if group < duty.halves:
        half = duty.half + group
        value, key = (
            gl.arange(0, WIDTH, gl.SliceLayout(1, STATE)),
            gl.arange(0, DIM, gl.SliceLayout(0, STATE)),
        )
        cells = Cells(duty.head, half * WIDTH + value[:, None], key[None, :])
        state = open_state(states, segment, cells)
        for count in range(duty.chunks):
            stage, tile = state_at(pipeline.operands, count).stage, tile_of(pipeline, count, half)
            chunk = stage_of(pipeline.operands, stage, form.SOLVE_PARTS)
            if count % 2 == 0:
                wait(pipeline.empty, state_at(pipeline.empty, count - 2))
                kept.index(half).store(as_left(state, STATE))
            wait(pipeline.full, state_at(pipeline.full, count))
            clear_tails(chunk, tile, duty.rows - nth_chunk(duty, count, form)[0] * CHUNK, form)
            state = take_step(state, chunk, tile, form)
            release(pipeline, count, duty.halves == 1)
        close_state(states, segment, cells, state)


@gluon.jit
def clear_tails(
    chunk: SharedOperands, tile: gl.shared_memory_descriptor, rows: gl.tensor, form: ScanForm
) -> None:
    """Both warpgroups clear the same raw keys. Neither changes what the other has cleared."""
    if rows < CHUNK:
        clear_tail(tile, rows)
        if form.PER_HEAD:
            clear_tail(chunk.k, rows)
            if form.REVERSE:
                clear_tail(chunk.q, rows)
        fence_async_shared()
        barrier()


@gluon.jit
def take_step(
    state: gl.tensor, chunk: SharedOperands, tile: gl.shared_memory_descriptor, form: ScanForm
) -> gl.tensor:
    state = warpgroup_mma_wait(0, deps=[state])  # nothing is in flight, but ptxas would add waits of its own
    if form.PER_HEAD and form.REVERSE:
        return steps.step_in_reverse_on_raw_keys(state, chunk, tile)
    elif form.PER_HEAD:
        return steps.step_forwards_on_raw_keys(state, chunk, tile)
    elif form.REVERSE:
        return steps.step_in_reverse(state, chunk, tile)
    else:
        return steps.step_forwards(state, chunk, tile)


@gluon.jit
def load_chunks(
    pipeline: ScanPipeline,
    operand_map: gl.tensor,
    q_map: gl.tensor,
    k_map: gl.tensor,
    in_map: gl.tensor,
    duty: ScanDuty,
    sizes: ScanSizes,
    form: ScanForm,
) -> None:
    """The producer warp. Forwards it leaves q out."""
    BYTES: gl.constexpr = (2 + form.REVERSE) * WIDE_BYTES if form.PER_HEAD else STAGE_BYTES
    LAYOUT: gl.constexpr = in_map.layout
    key_head = duty.head // sizes.group.to(gl.int32)
    for count in range(duty.chunks):
        chunk, record = nth_chunk(duty, count, form)
        full, row = pipeline.full.index(state_at(pipeline.full, count).stage), duty.start + chunk * CHUNK
        wait(pipeline.empty, state_at(pipeline.empty, count - TOKEN_STAGES))
        mbarrier.expect(full, BYTES + TILE_BYTES, pred=duty.halves == 1)
        mbarrier.expect(full, BYTES + 2 * TILE_BYTES, pred=duty.halves == 2)
        for half in range(duty.half, duty.half + duty.halves):
            box = reinterpret(tile_of(pipeline, count, half), gl.bfloat16, [1, 1, CHUNK, WIDTH], LAYOUT)
            tma_load(in_map, [duty.batch, duty.head, row, half * WIDTH], full, box)

        wait(pipeline.scanned, state_at(pipeline.scanned, count - OPERAND_STAGES))
        stage, image = state_at(pipeline.operands, count).stage, 2 * record + chunk % 2
        if form.PER_HEAD:
            SHAPE: gl.constexpr = [1, WIDE_BYTES // (2 * IMAGE_ROW), IMAGE_ROW]
            operands = stage_of(pipeline.operands, stage, form.SOLVE_PARTS)
            tma_load(
                operand_map,
                [image, 0, 0],
                full,
                view(pipeline.operands, stage, SQUARES_AT, gl.bfloat16, SHAPE, IMAGE),
            )
            load_chunk(k_map, duty.batch, key_head, row, full, operands.k)
            if form.REVERSE:
                load_chunk(q_map, duty.batch, key_head, row, full, operands.q)
        else:
            FIRST: gl.constexpr = (
                0 if form.REVERSE else -WIDE_BYTES // (2 * IMAGE_ROW)
            )  # that map starts at k
            tma_load(operand_map, [image, FIRST, 0], full, image_of(pipeline.operands, stage))


@gluon.jit
def store_chunks(
    pipeline: ScanPipeline,
    kept: gl.shared_memory_descriptor,
    out_map: gl.tensor,
    state_map: gl.tensor,
    out: gl.tensor,
    tokens: gl.tensor,
    duty: ScanDuty,
    sizes: ScanSizes,
    form: ScanForm,
) -> None:
    """The storing warp. States and u go to their block's record, and dv to `out`."""
    for count in range(duty.chunks):
        chunk, record = nth_chunk(duty, count, form)
        wait(pipeline.scanned, state_at(pipeline.scanned, count))
        fence_async_shared()  # here, it is off the scan's critical path
        for half in range(duty.half, duty.half + duty.halves * sizes.stores.to(gl.int32)):
            tile, first = tile_of(pipeline, count, half), record * STATE_ROWS
            if count % 2 == 0:
                tma_store(state_map, [first + form.REVERSE * DIM + half * WIDTH, 0], kept.index(half))
            if form.REVERSE:
                row, rows = duty.batch * tokens + duty.start + chunk * CHUNK, duty.rows - chunk * CHUNK
                column, pitch = duty.head * DIM + half * WIDTH, sizes.value_heads * DIM
                if rows >= CHUNK:
                    tma_store(out_map, [row.to(gl.int32), column], tile)
                else:
                    store_tail(tile, out + row * pitch + column, pitch, rows)
            else:
                tma_store(out_map, [first + 2 * DIM + chunk % 2 * CHUNK, half * WIDTH], tile)
        tma.store_wait(0)
        arrive(pipeline.empty, state_at(pipeline.empty, count))
