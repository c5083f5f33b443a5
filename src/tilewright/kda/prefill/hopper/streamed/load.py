"""The scan's producer warp, which loads each chunk's values, and its operands once they are prepared."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.slices import CHUNK
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.segments import prefetch_state
from tilewright.kda.prefill.hopper.streamed.scratch import STAGE_BYTES, image_of
from tilewright.kda.prefill.hopper.sync_flags import PREPARED, Outlook, await_chunk
from tilewright.kda.prefill.hopper.transfers import first_value_row, load_values
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, index_of, segment_from
from tilewright.primitives.gluon import pinned, tma_load
from tilewright.primitives.pipeline import state_at, wait

OPERAND_STAGES, TOKEN_STAGES = gl.constexpr(5), gl.constexpr(8)
"""Values come from DRAM, and their tiles stay until the outputs have left. So they get more."""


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
        row = first_value_row(duty, segment)
        last = own + segment.chunks - 1
        while own <= last:
            full = pipeline.full.index(state_at(pipeline.full, count).stage)
            wait(pipeline.empty, state_at(pipeline.empty, count - TOKEN_STAGES))
            load_values(pipeline, count, v_map, full, workers, duty, segment, row, STAGE_BYTES)
            outlook = await_chunk(outlook, workers.sync_flags + PREPARED + pinned(own), last - own)
            chunk_index = gl.where(outlook.in_ring & 1 != 0, index_of(workers, duty.worker, ring_step), own)
            wait(pipeline.scanned, state_at(pipeline.scanned, count - OPERAND_STAGES))
            image = image_of(pipeline.operands, state_at(pipeline.operands, count).stage)
            tma_load(operand_map, [chunk_index, 0, 0], full, image)
            count, own, row = count + 1, own + 1, row + CHUNK
            ring_step = gl.where(ring_step == workers.ring - 1, 0, ring_step + 1)
