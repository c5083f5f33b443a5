"""The producer warp. It loads q and k by TMA, and unless the chunks are prepared, v and the gates too.

Each TMA instruction takes it 120 cycles or more, so it has little time for anything else.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import load_bias, load_log_rate, rate_of
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.on_chip.feed import InputMaps
from tilewright.kda.prefill.hopper.per_head.gates import AT_ONCE, activate_batch, batch_indices, store_first
from tilewright.kda.prefill.hopper.per_head.stages import HeadStages, stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.segments import prefetch_state
from tilewright.kda.prefill.hopper.transfers import first_value_row, load_values
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, WorkerSegment, is_prepared, segment_from
from tilewright.primitives.gluon import barrier, late_zero, reinterpret, tma_load
from tilewright.primitives.pipeline import PipelineState, state_at, wait
from tilewright.primitives.strided import element, rows_on


@gluon.jit
def load_segments(
    pipeline: ScanPipeline, maps: InputMaps, tokens: Tokens, states: States, workers: Workers, duty: Duty
) -> None:
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        if segment.chunks > 0:
            if segment.extent.done == 0:
                prefetch_state(states, segment.extent.slot, segment.head, 1)
            if is_prepared(workers):
                load_only_raw(pipeline, maps, tokens, segment, count)
            else:
                load_segment(pipeline, maps, tokens, workers, duty, segment, count)
        step, count = segment.following, count + segment.chunks


@gluon.jit
def load_only_raw(
    pipeline: ScanPipeline, maps: InputMaps, tokens: Tokens, segment: WorkerSegment, first: gl.tensor
) -> None:
    """Prepared chunks need no gates. Their steps are too short for this warp to load v as well."""
    stages, key_head = pipeline.operands, segment.head // tokens.group.to(gl.int32)
    for count in range(first, first + segment.chunks):
        place, row = state_at(pipeline.scanned, count), segment.key_start + (count - first) * CHUNK
        wait(pipeline.scanned, PipelineState(place.stage, 1 - place.phase))
        load_raw(maps.q, maps.k, segment.extent.span.batch, key_head, row, stages, count)


@gluon.jit
def load_segment(
    pipeline: ScanPipeline,
    maps: InputMaps,
    tokens: Tokens,
    workers: Workers,
    duty: Duty,
    segment: WorkerSegment,
    count: gl.tensor,
) -> None:
    TOKENS: gl.constexpr = AT_ONCE * CHUNK
    span, head = segment.extent.span, segment.head
    chunk, lane = batch_indices()
    token = chunk * CHUNK + lane
    gates = element(tokens.gates.g, span.batch, span.start + token, head, 0)
    betas = element(tokens.betas.beta, span.batch, span.start + token, head, 0)
    g, beta = gl.load(gates, token < segment.rows, 0.0), gl.load(betas, token < segment.rows, 0.0)
    rate, bias = rate_of(load_log_rate(tokens.gates, head)), load_bias(tokens.gates, head, 0, 1) + late_zero()
    key_head, row = head // tokens.group.to(gl.int32), first_value_row(duty, segment)
    for start in range(0, segment.rows, TOKENS):
        rows = segment.rows - start
        batch = activate_batch(tokens, g, beta, rate, bias, token < rows)
        gates, betas = rows_on(gates, tokens.gates.g, TOKENS), rows_on(betas, tokens.betas.beta, TOKENS)
        g, beta = gl.load(gates, token < rows - TOKENS, 0.0), gl.load(betas, token < rows - TOKENS, 0.0)
        for done in range(start, gl.minimum(start + TOKENS, segment.rows), CHUNK):
            stage, place = stage_at(pipeline.operands, count), state_at(pipeline.full, count)
            lap_before, full = PipelineState(place.stage, 1 - place.phase), pipeline.full.index(place.stage)
            wait(pipeline.scanned, lap_before)
            batch = store_first(batch, stage)
            barrier()
            load_raw(maps.q, maps.k, span.batch, key_head, segment.key_start + done, pipeline.operands, count)
            wait(pipeline.empty, lap_before)
            load_values(pipeline, count, maps.v, full, workers, duty, segment, row + done, 0)
            count += 1


@gluon.jit
def load_raw(
    q_map: gl.tensor,
    k_map: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    stages: HeadStages,
    count: gl.tensor,
) -> None:
    """The maps' axes are batch, head, token and channel. A box is as wide as the swizzle."""
    WIDTH: gl.constexpr = k_map.block_shape[-1]
    LAYOUT: gl.constexpr = k_map.layout
    raw, loaded = stage_at(stages, count).raw, stages.loaded.index(state_at(stages.loaded, count).stage)
    boxes = reinterpret(raw, k_map.dtype, [2 * DIM // WIDTH, 1, 1, CHUNK, WIDTH], LAYOUT)
    mbarrier.expect(loaded, 2 * 2 * CHUNK * DIM)
    for n in gl.static_range(DIM // WIDTH):
        tma_load(k_map, [batch, head, row, n * WIDTH], loaded, boxes.index(2 * n))
        tma_load(q_map, [batch, head, row, n * WIDTH], loaded, boxes.index(2 * n + 1))
