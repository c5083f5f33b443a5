"""The per-head kernel, whose warps form a pipeline of chunks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.slices import Form
from tilewright.kda.prefill.hopper.consumers import scan_segments
from tilewright.kda.prefill.hopper.on_chip.feed import InputMaps
from tilewright.kda.prefill.hopper.per_head.load import load_segments
from tilewright.kda.prefill.hopper.per_head.products import multiply_segments
from tilewright.kda.prefill.hopper.per_head.scratch import OperandMaps
from tilewright.kda.prefill.hopper.per_head.solve import Prepared, solve_or_fetch
from tilewright.kda.prefill.hopper.per_head.stages import BARRIERS, STAGES, allocate_head_stages
from tilewright.kda.prefill.hopper.per_head.step import Source, scan_on_raw_keys, step_halfway_on_raw_keys
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, allocate_pipeline
from tilewright.kda.prefill.hopper.sync_flags import NEXT_WORKER, OVERSHOT
from tilewright.kda.prefill.hopper.transfers import store_chunks
from tilewright.kda.prefill.hopper.work_table import Duty, Tables, Workers, duty_of, has_duty, load_workers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


@gluon.jit
def kda_per_head(
    q_map: gl.tensor,
    k_map: gl.tensor,
    factors_map: gl.tensor,
    squares_map: gl.tensor,
    v_map: gl.tensor,
    out_map: gl.tensor,
    tokens: Tokens,
    out: gl.tensor,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    tables: Tables,
    form: Form,
    closes: gl.tensor,
    follows_preparation: gl.tensor,
) -> None:
    """Scans the chunks of one worker, on a persistent grid of one CTA for each multiprocessor.

    One warp loads a chunk, a warpgroup takes its products, one of two warps solves it, two warpgroups each
    scan half of its value channels, and one warp stores it. As in `kda_scan`, two CTAs may share a worker,
    and a split sequence takes a second launch that `closes`. That one always has two CTAs for each worker.
    In both those cases the chunks are prepared already, and the two warps fetch their operands instead.
    """
    pipeline = allocate_pipeline(allocate_head_stages(form, STAGES, BARRIERS), v_map, STAGES, 2)
    if follows_preparation == 0:  # that runs beside this kernel. `sync_flags.py` says what orders the two
        pdl_wait(True)
    pdl_launch_dependents(True)
    drawn = gl.atomic_add(tables.sync_flags + NEXT_WORKER + closes, 1, sem="acquire")
    workers = load_workers(tables, closes != 0)
    if not has_duty(workers, drawn, closes):
        pdl_wait(True)
        return
    if drawn < 0:  # never, but ptxas then keeps the maps' addresses in uniform registers
        q_map, k_map, v_map, out_map = k_map, q_map, out_map, v_map
    duty, maps = duty_of(workers, drawn, closes), InputMaps(q_map, k_map, v_map)
    prepared = Prepared(OperandMaps(factors_map, squares_map), v_map, pass_, tokens.group.to(gl.int32))
    gl.warp_specialize(
        [
            (consume, (pipeline, form, states, handed, pass_, workers, duty, gl.to_tensor(0))),
            (consume, (pipeline, form, states, handed, pass_, workers, duty, gl.to_tensor(1))),
            (multiply_segments, (pipeline.operands, tokens, workers, duty, form)),
            (load_segments, (pipeline, maps, tokens, states, workers, duty)),
            (solve_or_fetch, (pipeline, prepared, workers, duty, form, gl.to_tensor(0))),
            (solve_or_fetch, (pipeline, prepared, workers, duty, form, gl.to_tensor(1))),
            (store_chunks, (pipeline, out_map, out, workers, duty, False)),
        ],
        worker_num_warps=[4, 4, 1, 1, 1, 1],
        worker_num_regs=[160, 120, 72, 72, 72, 72],
    )
    pdl_wait(True)  # what follows this kernel must also find preparation ended


@gluon.jit
def consume(
    pipeline: ScanPipeline,
    form: Form,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    workers: Workers,
    duty: Duty,
    group: gl.tensor,
) -> None:
    scan_segments(
        pipeline,
        scan_on_raw_keys,
        step_halfway_on_raw_keys,
        Source(form, workers.sync_flags + OVERSHOT + duty.worker),
        form,
        states,
        handed,
        pass_,
        workers,
        duty,
        group,
    )
