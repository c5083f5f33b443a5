"""The two warps that finish a chunk's operands, or else fetch them. Either is slow, so they take turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.per_head.scratch import OperandMaps, load_operands, place_bytes
from tilewright.kda.prefill.hopper.per_head.squares import solve_chunk
from tilewright.kda.prefill.hopper.per_head.stages import stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.transfers import first_value_row, load_values
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, is_prepared, own_place, segment_from
from tilewright.primitives.pipeline import PipelineState, arrive, state_at, wait


@gluon.jit
def solve_or_fetch(
    pipeline: ScanPipeline,
    maps: OperandMaps,
    v_map: gl.tensor,
    workers: Workers,
    duty: Duty,
    form: Form,
    count: gl.tensor,
) -> None:
    """Takes every other chunk of the worker, from the `count`-th."""
    BYTES: gl.constexpr = place_bytes(form.SOLVE_PARTS)
    step, end, multiplied = gl.to_tensor(0), gl.to_tensor(0), pipeline.operands.multiplied
    while step < workers.steps:
        segment, first_place = segment_from(workers, duty, step), own_place(workers, duty, step)
        first, step, end = end, segment.following, end + segment.chunks
        while count < end:
            stage, place = stage_at(pipeline.operands, count), state_at(pipeline.full, count)
            if is_prepared(workers):
                full, row = (
                    pipeline.full.index(place.stage),
                    first_value_row(duty, segment) + (count - first) * CHUNK,
                )
                wait(pipeline.empty, PipelineState(place.stage, 1 - place.phase))
                load_values(pipeline, count, v_map, full, workers, duty, segment, row, BYTES)
                load_operands(
                    maps, first_place + (count - first) * workers.heads.to(gl.int32), stage, form, full
                )
                wait(multiplied, state_at(multiplied, count))
            else:
                wait(multiplied, state_at(multiplied, count))
                solve_chunk(stage, form)
                fence_async_shared()  # also for what the products' warpgroup stored
            arrive(pipeline.full, place)
            count += 2
