"""The two warps that finish a chunk's operands. The inverse is one long chain, so they take turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.intra_chunk.inverse import invert_chunk, rounding_error
from tilewright.kda.intra_chunk.norms import overshoots
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.per_head.stages import HeadStage, as_system, stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.sync_flags import OVERSHOT
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, segment_from
from tilewright.primitives.pipeline import arrive, state_at, wait
from tilewright.primitives.warp_matrices import TILE, beside, filled, read_column, read_row, stacked

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def solve_alternately(
    pipeline: ScanPipeline, workers: Workers, duty: Duty, form: Form, count: gl.tensor
) -> None:
    """Takes every other chunk of the worker, from the `count`-th."""
    step, end = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step, end = segment.following, end + segment.chunks
        while count < end:
            wait(pipeline.operands.multiplied, state_at(pipeline.operands.multiplied, count))
            stage = stage_at(pipeline.operands, count)
            store_factors(stage)
            if form.SOLVE_PARTS == 1:
                store_inverse(stage, 1)
            elif overshoots(stage.erased):
                store_inverse(stage, 2)
                gl.store(workers.sync_flags + OVERSHOT + duty.worker, 1)
            else:
                store_inverse(stage, 1)
            fence_async_shared()  # also for what the products' warpgroup stored
            arrive(pipeline.full, state_at(pipeline.full, count))
            count += 2


@gluon.jit
def store_factors(stage: HeadStage) -> None:
    log_decay, whole = stage.log_decay.load(LANES), stage.log_decay.slice(CHUNK - 1, 1).load(LANES)
    since_start = gl.exp2(log_decay)
    stage.recall.store(since_start * -1.0 * stage.k_factor.load(LANES))
    stage.read.store(since_start * stage.q_factor.load(LANES))
    stage.write.store(gl.exp2(whole - log_decay))


@gluon.jit
def store_inverse(stage: HeadStage, PARTS: gl.constexpr) -> None:
    first, corner, second = invert_chunk(
        quadrant(stage, 0, 0, PARTS), quadrant(stage, TILE, 0, PARTS), quadrant(stage, TILE, TILE, PARTS)
    )
    inverse = stacked(beside(first, filled(0.0, TILE, TILE)), beside(corner, second))
    solve = (inverse * read_column(stage.k_factor) * read_row(stage.beta)).reshape(CHUNK, CHUNK)
    stage.solve.store(solve.to(gl.bfloat16))
    if PARTS == 2:
        stage.solve_rest.store(rounding_error(solve, gl.bfloat16))


@gluon.jit
def quadrant(stage: HeadStage, ROW: gl.constexpr, COLUMN: gl.constexpr, PARTS: gl.constexpr) -> gl.tuple:
    first = as_system(stage.solve).slice(ROW, TILE).slice(COLUMN, TILE, dim=1)
    if PARTS == 2:
        return first, as_system(stage.solve_rest).slice(ROW, TILE).slice(COLUMN, TILE, dim=1)
    else:
        return (first,)
