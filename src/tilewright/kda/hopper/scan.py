"""The second kernel: one CTA carries half of one head's state through one sequence.

A warpgroup keeps 64 rows of the transposed state, [V, K], in float32 accumulators, and feeds them to
wgmma from registers. One more warp moves blocks through a ring of stages with TMA. Each stage's
output overwrites its values.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.hopper.operands import (
    CHUNK,
    DIM,
    TILE,
    Operands,
    Scratch,
    allocate_ring,
    chunk_of,
    load_stage,
    retyped,
    stage_of,
)
from tilewright.kda.stages.sequences import Piece, Sequences, Slab, piece_at
from tilewright.kda.stages.states import (
    Cells,
    States,
    load_state,
    record_state,
    snapshot_token,
    store_state,
)
from tilewright.runtime.gluon import allocate_barriers, barrier, tma_load, tma_store

WIDTH = gl.constexpr(64)
"""Value channels in a CTA: the M of one wgmma."""
STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM.value, 16]))
TOKENS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Pipeline(NamedTuple):
    """Every field has a leading axis of stages."""

    operands: Operands
    tokens: gl.shared_memory_descriptor
    """Values on the way in, outputs on the way out."""
    loaded: gl.shared_memory_descriptor
    """Completes when TMA has filled the stage."""
    scanned: gl.shared_memory_descriptor
    """Completes when the stage's values have become outputs."""


class Job(NamedTuple):
    """A CTA's window on v and on the output, both seen as [B * T, HV * V]."""

    row: gl.tensor
    rows: gl.tensor
    head: gl.tensor
    value: gl.tensor
    """The first of its value channels."""
    block: gl.tensor
    """Its first block in scratch. The next is `heads` further on."""
    heads: gl.tensor


@gluon.jit
def kda_scan(
    wide: gl.tensor,
    small: gl.tensor,
    v_map: gl.tensor,
    out_map: gl.tensor,
    out: gl.tensor,
    states: States,
    sequences: Sequences,
    heads: gl.tensor,
    slab: Slab,
    STAGES: gl.constexpr,
    SOLVE_PARTS: gl.constexpr,
) -> None:
    BLOCK: gl.constexpr = v_map.block_shape[0]
    heads = heads.to(gl.int32)
    # The two halves of a head are neighbours, so the second to ask for an operand finds it in L2.
    half, head, index = gl.program_id(0) % 2, gl.program_id(0) // 2 % heads, gl.program_id(0) // 2 // heads
    piece = piece_at(sequences, slab, index, BLOCK)
    if piece.present:
        span = piece.span
        row = (span.batch * sequences.tokens + span.start).to(gl.int32)
        rows = (span.end - span.start).to(gl.int32)
        job = Job(row, rows, head, half * WIDTH, span.slot.to(gl.int32) * heads + head, heads)
        pipeline = Pipeline(
            allocate_ring(STAGES, BLOCK, SOLVE_PARTS),
            gl.allocate_shared_memory(out.dtype.element_ty, [STAGES, BLOCK, WIDTH], TILE),
            allocate_barriers(STAGES, 1),
            allocate_barriers(STAGES, 1),
        )
        gl.warp_specialize(
            [
                (scan_blocks, (pipeline, job, states, slab, piece, out)),
                (move_blocks, (pipeline, job, Scratch(wide, small), v_map, out_map)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )


@gluon.jit
def move_blocks(pipeline: Pipeline, job: Job, scratch: Scratch, v_map: gl.tensor, out_map: gl.tensor) -> None:
    """Stores the output that a stage holds, then refills the stage."""
    STAGES: gl.constexpr = pipeline.tokens.shape[0]
    BLOCK: gl.constexpr = pipeline.tokens.shape[1]
    blocks, column = gl.cdiv(job.rows, BLOCK), job.head * DIM + job.value
    for n in range(blocks + STAGES):
        stage, previous = n % STAGES, n - STAGES
        values, loaded = pipeline.tokens.index(stage), pipeline.loaded.index(stage)
        if previous >= 0:
            mbarrier.wait(pipeline.scanned.index(stage), previous // STAGES % 2)
            if previous < job.rows // BLOCK:  # a ragged tail is stored by the scan
                tma_store(out_map, [job.row + previous * BLOCK, column], values)
        if n < blocks:
            load_stage(
                pipeline.operands, stage, scratch, job.block + n * job.heads, loaded, 2 * BLOCK * WIDTH
            )
            tma.store_wait(0)
            tma_load(v_map, [job.row + n * BLOCK, column], loaded, values)
    tma.store_wait(0)


@gluon.jit
def scan_blocks(
    pipeline: Pipeline, job: Job, states: States, slab: Slab, piece: Piece, out: gl.tensor
) -> None:
    """A branch between chunks slows the scan by a tenth, so only the snapshot's block has them.

    It gets a loop of its own, not an `if`: ptxas 12.8 miscompiles wgmma descriptors that two arms share.
    """
    STAGES: gl.constexpr = pipeline.tokens.shape[0]
    BLOCK: gl.constexpr = pipeline.tokens.shape[1]
    value, key = gl.arange(0, WIDTH, gl.SliceLayout(1, STATE)), gl.arange(0, DIM, gl.SliceLayout(0, STATE))
    cells = Cells(job.head, job.value + value[:, None], key[None, :])
    state, blocks = load_state(states, slab, piece, cells), gl.cdiv(job.rows, BLOCK)
    if states.snapshots is None or states.history is not None:
        state = scan_range(state, 0, blocks, pipeline, job, states, piece, cells, RECORD=True)
    else:
        snapshot = snapshot_token(states, piece)
        first = gl.where(snapshot >= 0, gl.minimum(snapshot // BLOCK, blocks), blocks)
        end = gl.minimum(first + 1, blocks)
        state = scan_range(state, 0, first, pipeline, job, states, piece, cells, RECORD=False)
        state = scan_range(state, first, end, pipeline, job, states, piece, cells, RECORD=True)
        state = scan_range(state, end, blocks, pipeline, job, states, piece, cells, RECORD=False)
    store_state(states, slab, piece, cells, state)
    if job.rows % BLOCK != 0:
        store_tail(pipeline.tokens.index(job.rows // BLOCK % STAGES), job, out)


@gluon.jit
def scan_range(
    state: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    pipeline: Pipeline,
    job: Job,
    states: States,
    piece: Piece,
    cells: Cells,
    RECORD: gl.constexpr,
) -> gl.tensor:
    STAGES: gl.constexpr = pipeline.tokens.shape[0]
    BLOCK: gl.constexpr = pipeline.tokens.shape[1]
    snapshot = snapshot_token(states, piece)
    for n in range(first, end):
        stage = n % STAGES
        operands, tile = stage_of(pipeline.operands, stage), pipeline.tokens.index(stage)
        mbarrier.wait(pipeline.loaded.index(stage), n // STAGES % 2)
        values = ready_values(tile, job.rows - n * BLOCK)
        # Nothing is in flight, but ptxas cannot tell, and would put waits of its own in the first chunk.
        state = warpgroup_mma_wait(0, deps=[state])
        for chunk in gl.static_range(BLOCK // CHUNK):
            if RECORD:
                record_state(states, piece, cells, n * BLOCK + chunk * CHUNK, snapshot, state)
            v, o = values.slice(chunk * CHUNK, CHUNK), tile.slice(chunk * CHUNK, CHUNK)
            state = step(state, chunk_of(operands, chunk), v, o)
        fence_async_shared()
        barrier()
        mbarrier.arrive(pipeline.scanned.index(stage))
    return state


@gluon.jit
def step(
    state: gl.tensor, chunk: Operands, v: gl.shared_memory_descriptor, o: gl.shared_memory_descriptor
) -> gl.tensor:
    """The three equations of `operands.py`, transposed. Only `u` and the update depend on each other."""
    zero = gl.zeros([WIDTH, CHUNK], gl.float32, TOKENS)
    decay = chunk.decay.load(gl.SliceLayout(0, STATE))
    held = as_left(state, TOKENS)
    u = zero
    for n in gl.static_range(len(chunk.solve)):
        u = warpgroup_mma(v.permute([1, 0]), chunk.solve[n].permute([1, 0]), u, use_acc=n > 0, is_async=True)
    u = warpgroup_mma(held, chunk.w.permute([1, 0]), u, is_async=True)
    output = warpgroup_mma(held, chunk.q.permute([1, 0]), zero, use_acc=False, is_async=True)
    state *= decay[None, :]
    u = warpgroup_mma_wait(1, deps=[u])
    output = warpgroup_mma(as_left(u, TOKENS), chunk.qk.permute([1, 0]), output, is_async=True)
    state = warpgroup_mma(as_left(u, STATE), chunk.k, state, is_async=True)
    output, _ = warpgroup_mma_wait(1, deps=[output, held])
    o.permute([1, 0]).store(output.to(o.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def as_left(accumulator: gl.tensor, PRODUCT: gl.constexpr) -> gl.tensor:
    """An accumulator as wgmma's left operand. The layouts agree, so nothing moves between threads.

    `.to` converts singly. ptxas pairs those up only sometimes, and otherwise the scan is a tenth slower.
    """
    pairs = gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [accumulator], gl.bfloat16, True, 2
    )
    return gl.convert_layout(pairs, gl.DotOperandLayout(0, PRODUCT, 2))


@gluon.jit
def ready_values(tile: gl.shared_memory_descriptor, rows: gl.tensor) -> gl.shared_memory_descriptor:
    """The tile in bf16, with zeros past `rows`: what follows a sequence may be NaN, and 0 * NaN is NaN."""
    values = retyped(tile, gl.bfloat16)
    if tile.dtype != gl.bfloat16 or rows < tile.shape[0]:
        row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, ROWS))[:, None]
        values.store(gl.where(row < rows, tile.load(ROWS), 0.0).to(gl.bfloat16))
        fence_async_shared()
        barrier()
    return values


@gluon.jit
def store_tail(tile: gl.shared_memory_descriptor, job: Job, out: gl.tensor) -> None:
    """TMA would store the whole tile, over the start of the next sequence."""
    BLOCK: gl.constexpr = tile.shape[0]
    row = job.rows // BLOCK * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS))[:, None]
    value = job.value + gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS))[None, :]
    target = out + ((job.row + row).to(gl.int64) * job.heads + job.head) * DIM + value
    gl.store(target, tile.load(ROWS), mask=row < job.rows)
