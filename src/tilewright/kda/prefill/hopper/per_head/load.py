"""The producer warp. It loads q, k and v by TMA, and activates and sums the gates, one in each lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import (
    LIFT,
    activate_betas,
    activate_gates,
    load_bias,
    load_log_rate,
    rate_of,
)
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.kda.prefill.hopper.on_chip.feed import InputMaps
from tilewright.kda.prefill.hopper.per_head.stages import HeadStage, stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline
from tilewright.kda.prefill.hopper.segments import prefetch_state
from tilewright.kda.prefill.hopper.transfers import first_value_row, load_values
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, WorkerSegment, segment_from
from tilewright.primitives.gluon import barrier, late_zero, prefetch, reinterpret, tma_load
from tilewright.primitives.pipeline import PipelineState, state_at, wait
from tilewright.primitives.strided import element, rows_on

LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
AHEAD = gl.constexpr(4 * CHUNK)
"""How many tokens ahead the gates and beta are brought to L2. One chunk's time would not cover DRAM's."""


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
            load_segment(pipeline, maps, tokens, workers, duty, segment, count)
        step, count = segment.following, count + segment.chunks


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
    span, head, lane = segment.extent.span, segment.head, gl.arange(0, CHUNK, LANES)
    gates = element(tokens.gates.g, span.batch, span.start + lane, head, 0)
    betas = element(tokens.betas.beta, span.batch, span.start + lane, head, 0)
    g, beta = gl.load(gates, lane < segment.rows, 0.0), gl.load(betas, lane < segment.rows, 0.0)
    rate, bias = rate_of(load_log_rate(tokens.gates, head)), load_bias(tokens.gates, head, 0, 1) + late_zero()
    key_head, row = head // tokens.group.to(gl.int32), first_value_row(duty, segment)
    for done in range(0, segment.rows, CHUNK):
        place, rows = state_at(pipeline.full, count), segment.rows - done
        stage, lap_before = (
            stage_at(pipeline.operands, place.stage),
            PipelineState(place.stage, 1 - place.phase),
        )
        wait(pipeline.scanned, lap_before)
        mbarrier.expect(stage.loaded, 2 * 2 * CHUNK * DIM)
        load_raw(maps, span.batch, key_head, segment.key_start + done, stage)

        own_g, own_beta = g.to(gl.float32), beta.to(gl.float32)
        gates, betas = rows_on(gates, tokens.gates.g, CHUNK), rows_on(betas, tokens.betas.beta, CHUNK)
        g, beta = gl.load(gates, lane < rows - CHUNK, 0.0), gl.load(betas, lane < rows - CHUNK, 0.0)
        lifted = activate_gates(tokens.gates, own_g, rate, bias + late_zero(), lane < rows, gl.float32)
        stage.log_decay.store(gl.associative_scan(lifted * (1 / LIFT), 0, plus))
        stage.beta.store(activate_betas(tokens.betas, own_beta, lane < rows))
        barrier()
        mbarrier.arrive(stage.loaded)
        if rows >= AHEAD + CHUNK:
            prefetch(rows_on(gates, tokens.gates.g, AHEAD - CHUNK))
            prefetch(rows_on(betas, tokens.betas.beta, AHEAD - CHUNK))

        wait(pipeline.empty, lap_before)
        load_values(
            pipeline, count, maps.v, pipeline.full.index(place.stage), workers, duty, segment, row + done, 0
        )
        count += 1


@gluon.jit
def load_raw(maps: InputMaps, batch: gl.tensor, head: gl.tensor, row: gl.tensor, stage: HeadStage) -> None:
    """The maps' axes are batch, head, token and channel. A box is as wide as the swizzle."""
    WIDTH: gl.constexpr = maps.k.block_shape[-1]
    LAYOUT: gl.constexpr = maps.k.layout
    boxes = reinterpret(stage.raw, maps.k.dtype, [2 * DIM // WIDTH, 1, 1, CHUNK, WIDTH], LAYOUT)
    for n in gl.static_range(DIM // WIDTH):
        tma_load(maps.k, [batch, head, row, n * WIDTH], stage.loaded, boxes.index(2 * n))
        tma_load(maps.q, [batch, head, row, n * WIDTH], stage.loaded, boxes.index(2 * n + 1))


@gluon.jit
def plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b
