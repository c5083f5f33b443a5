"""The two warps that finish a chunk's operands, or else fetch them. Either is slow, so they take turns."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.per_head.scratch import OperandMaps, flag_of, load_operands, place_bytes
from tilewright.kda.prefill.hopper.per_head.squares import solve_chunk
from tilewright.kda.prefill.hopper.per_head.stages import stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.sync_flags import Outlook, await_chunk
from tilewright.kda.prefill.hopper.transfers import first_value_row, load_values
from tilewright.kda.prefill.hopper.work_table import (
    Duty,
    Workers,
    is_prepared,
    own_place,
    segment_from,
)
from tilewright.primitives.pipeline import PipelineState, arrive, state_at, wait


class Prepared(NamedTuple):
    """Where prepared chunks are fetched from."""

    maps: OperandMaps
    v_map: gl.tensor
    pass_: WorkspacePass
    group: gl.tensor


@gluon.jit
def solve_or_fetch(
    pipeline: ScanPipeline,
    source: Prepared,
    workers: Workers,
    duty: Duty,
    form: Form,
    count: gl.tensor,
) -> None:
    """Takes every other chunk of the worker, from the `count`-th."""
    if is_prepared(workers):
        fetch_alternately(pipeline, source, workers, duty, form, count)
    else:
        solve_alternately(pipeline, workers, duty, form, count)


@gluon.jit
def solve_alternately(
    pipeline: ScanPipeline, workers: Workers, duty: Duty, form: Form, count: gl.tensor
) -> None:
    step, end, multiplied = gl.to_tensor(0), gl.to_tensor(0), pipeline.operands.multiplied
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step, end = segment.following, end + segment.chunks
        while count < end:
            wait(multiplied, state_at(multiplied, count))
            solve_chunk(stage_at(pipeline.operands, count), form)
            fence_async_shared()  # also for what the products' warpgroup stored
            arrive(pipeline.full, state_at(pipeline.full, count))
            count += 2


@gluon.jit
def fetch_alternately(
    pipeline: ScanPipeline, source: Prepared, workers: Workers, duty: Duty, form: Form, count: gl.tensor
) -> None:
    """Loads each chunk's v and its operands. q and k arrive through the products' warpgroup."""
    BYTES: gl.constexpr = place_bytes(form.SOLVE_PARTS)
    step, end, multiplied = gl.to_tensor(0), gl.to_tensor(0), pipeline.operands.multiplied
    while step < workers.steps:
        segment, first_index = segment_from(workers, duty, step), own_place(workers, duty, step)
        flags = flag_of(workers.sync_flags, source.pass_, segment.head // source.group, first_index)
        first, step, end = end, segment.following, end + segment.chunks
        outlook = Outlook(gl.cast(0, gl.uint32), gl.cast(0, gl.uint32))
        while count < end:
            state, n = state_at(pipeline.full, count), count - first
            full, row = pipeline.full.index(state.stage), first_value_row(duty, segment) + n * CHUNK
            wait(pipeline.empty, PipelineState(state.stage, 1 - state.phase))
            load_values(pipeline, count, source.v_map, full, workers, duty, segment, row, BYTES)
            skipped = Outlook(outlook.prepared >> 1, outlook.in_ring)  # past the other warp's chunk
            outlook = await_chunk(skipped, flags + n, end - 1 - count)
            place = (first_index + n) * workers.heads.to(gl.int32) + segment.head
            load_operands(source.maps, place, stage_at(pipeline.operands, count), form, full)
            wait(multiplied, state_at(multiplied, count))
            arrive(pipeline.full, state)
            count += 2
