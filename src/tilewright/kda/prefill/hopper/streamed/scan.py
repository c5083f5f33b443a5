"""The scan: one CTA carries states through the sequences of one worker, or half of each state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States
from tilewright.kda.prefill.hopper.consumers import release, scan_segments
from tilewright.kda.prefill.hopper.operands import SharedOperands
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, allocate_pipeline, tile_of
from tilewright.kda.prefill.hopper.step import half_step, in_bfloat16, scan_chunk
from tilewright.kda.prefill.hopper.streamed.load import OPERAND_STAGES, TOKEN_STAGES, load_chunks
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch, allocate_images, stage_of, targets_at
from tilewright.kda.prefill.hopper.sync_flags import NEXT_WORKER
from tilewright.kda.prefill.hopper.transfers import store_chunks
from tilewright.kda.prefill.hopper.work_table import Duty, Tables, Workers, duty_of, has_duty, load_workers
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
    if not has_duty(workers, drawn, closes):
        pdl_wait(True)
        return
    duty = duty_of(workers, drawn, closes)
    pipeline = allocate_pipeline(allocate_images(OPERAND_STAGES), v_map, TOKEN_STAGES, 1)
    gl.warp_specialize(
        [
            (consume, (pipeline, scratch, states, handed, pass_, workers, duty, gl.to_tensor(0))),
            (consume, (pipeline, scratch, states, handed, pass_, workers, duty, gl.to_tensor(1))),
            (load_chunks, (pipeline, operand_map, v_map, states, workers, duty)),
            (store_chunks, (pipeline, out_map, out, workers, duty, True)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[216, 72, 72],
    )
    pdl_wait(True)  # what follows this kernel must also find preparation ended


@gluon.jit
def consume(
    pipeline: ScanPipeline,
    scratch: Scratch,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    group: gl.tensor,
) -> None:
    scan_segments(
        pipeline,
        scan_chunks,
        step_halfway,
        scratch,
        scratch.form,
        states,
        handed,
        pass_,
        workers,
        duty,
        group,
    )


@gluon.jit
def scan_chunks(
    state: gl.tensor,
    pipeline: ScanPipeline,
    scratch: Scratch,
    first: gl.tensor,
    end: gl.tensor,
    half: gl.tensor,
    alone: gl.tensor,
) -> gl.tensor:
    for count in range(first, end):
        chunk, tile = operands_of(pipeline, scratch, count), tile_of(pipeline, count, half)
        wait(pipeline.full, state_at(pipeline.full, count))
        state = scan_chunk(state, chunk, in_bfloat16(tile), tile, True)
        release(pipeline, count, alone)
    return state


@gluon.jit
def step_halfway(
    state: gl.tensor,
    pipeline: ScanPipeline,
    scratch: Scratch,
    count: gl.tensor,
    tile: gl.shared_memory_descriptor,
    own: gl.tensor,
) -> gl.tensor:
    return half_step(state, operands_of(pipeline, scratch, count), tile, targets_at(scratch, own, own))


@gluon.jit
def operands_of(pipeline: ScanPipeline, scratch: Scratch, count: gl.tensor) -> SharedOperands:
    return stage_of(pipeline.operands, state_at(pipeline.operands, count).stage, scratch.form.SOLVE_PARTS)
