"""The product: persistent CTAs, in which one warp loads with TMA and one or two warpgroups multiply.

It computes the transpose, weights times activations, because only wgmma's left operand can come from
registers. That also lets a tile have as few as 8 rows of the output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
)

from tilewright.epilogues.store import EpilogueArguments, finish_tile
from tilewright.gemm.common.operands import OperandArguments
from tilewright.gemm.common.work import LinearWork, count_units, first_unit, segment_at
from tilewright.gemm.hopper.activations import permute_in_place
from tilewright.gemm.hopper.main_loop import LinearPipeline, accumulate, tile_rows
from tilewright.gemm.hopper.scales import WeightRows, prefetch_scales
from tilewright.primitives.gluon import barrier, tma_load
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import (
    advance,
    allocate_barriers,
    allocate_stages,
    first_state,
    wait,
)


@gluon.jit
def linear_hopper(
    x_map: gl.tensor,
    weight_map: gl.tensor,
    weight: OperandArguments,
    work: LinearWork,
    epilogue: EpilogueArguments,
    STAGES: gl.constexpr,
    SLICE: gl.constexpr,
    PERMUTE: gl.constexpr,
) -> None:
    """Computes a product and its epilogue, on a persistent grid with a CTA for each place on the chip.

    One producer warp loads with TMA, and one or two consumer warpgroups issue the MMAs. With `PERMUTE`, two
    more warps reorder x in between. A *slice* is the elements along K that one group of wgmmas takes, and a
    stage holds at least two.
    """
    x, weights = allocate_stages(x_map, STAGES), allocate_stages(weight_map, STAGES)
    full, empty = allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1)
    if PERMUTE:
        pipeline = LinearPipeline(x, weights, full, allocate_barriers(STAGES, 1), empty)
        gl.warp_specialize(
            [
                (consumer, (pipeline, weight, work, epilogue, SLICE)),
                (producer, (pipeline, x_map, weight_map, weight, work)),
                (permute_stages, (pipeline, weight, work, SLICE)),
            ],
            worker_num_warps=[1, 2],
            worker_num_regs=[40, 40],
        )
    else:
        pipeline = LinearPipeline(x, weights, full, full, empty)
        gl.warp_specialize(
            [
                (consumer, (pipeline, weight, work, epilogue, SLICE)),
                (producer, (pipeline, x_map, weight_map, weight, work)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )


@gluon.jit
def producer(
    pipeline: LinearPipeline,
    x_map: gl.tensor,
    weight_map: gl.tensor,
    weight: OperandArguments,
    work: LinearWork,
) -> None:
    BLOCK_N: gl.constexpr = pipeline.weights.shape[1]
    BLOCK_K: gl.constexpr = pipeline.x.shape[2]
    state, unit = first_state(PRODUCER=True), first_unit(work)
    while unit < count_units(work):
        segment = segment_at(work, unit)
        unit = segment.following
        if weight.GROUP > 0:  # a prefetch cannot go stale
            k, end_k = segment.first * BLOCK_K, segment.end * BLOCK_K
            prefetch_scales(weight, segment.n_tile * BLOCK_N, k, end_k, BLOCK_N)
        pdl_wait(True)
        pdl_launch_dependents(True)
        for k_tile in range(segment.first, segment.end):
            x, weights = pipeline.x.index(state.stage), pipeline.weights.index(state.stage)
            full = pipeline.full.index(state.stage)
            wait(pipeline.empty, state)
            mbarrier.expect(full, 2 * (x.shape[0] * x.shape[1] + weights.shape[0] * weights.shape[1]))
            tma_load(weight_map, [segment.n_tile * BLOCK_N, k_tile * weights.shape[1]], full, weights)
            tma_load(x_map, [segment.m_tile * x.shape[0], k_tile * BLOCK_K], full, x)
            state = advance(state, pipeline.empty)


@gluon.jit
def permute_stages(
    pipeline: LinearPipeline, weight: OperandArguments, work: LinearWork, SLICE: gl.constexpr
) -> None:
    state, unit = first_state(PRODUCER=False), first_unit(work)
    while unit < count_units(work):
        segment = segment_at(work, unit)
        unit = segment.following
        for _ in range(segment.first, segment.end):
            wait(pipeline.full, state)
            permute_in_place(pipeline.x.index(state.stage), SLICE, weight.FORMAT)
            fence_async_shared()
            barrier()  # one thread arrives for both warps
            mbarrier.arrive(pipeline.ready.index(state.stage))
            state = advance(state, pipeline.empty)


@gluon.jit
def consumer(
    pipeline: LinearPipeline,
    weight: OperandArguments,
    work: LinearWork,
    epilogue: EpilogueArguments,
    SLICE: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = pipeline.x.shape[1]
    BLOCK_N: gl.constexpr = pipeline.weights.shape[1]
    state, unit = first_state(PRODUCER=False), first_unit(work)
    while unit < count_units(work):
        segment = segment_at(work, unit)
        unit = segment.following
        pdl_wait(True)
        rows = WeightRows(0, segment.n_tile * BLOCK_N + tile_rows(pipeline, SLICE))
        sums, state = accumulate(pipeline, weight, rows, segment.first, segment.end, state, SLICE, BLOCK_M)
        finish_strips(epilogue, sums[0], segment.part, segment.m_tile * BLOCK_M, segment.n_tile * BLOCK_N)


@gluon.jit
def finish_strips(
    epilogue: EpilogueArguments,
    acc: gl.tensor,
    part: gl.tensor,
    first_row: gl.tensor,
    first_channel: gl.tensor,
) -> None:
    """Transposes through shared memory, a vector for each thread at a time, so that accesses coalesce."""
    BLOCK_N: gl.constexpr = acc.shape[0]
    BLOCK_M: gl.constexpr = acc.shape[1]
    if 8 * 32 * gl.num_warps() < BLOCK_M * BLOCK_N:
        upper, lower = acc.reshape(BLOCK_N, 2, BLOCK_M // 2).permute(0, 2, 1).split()
        finish_strips(epilogue, upper, part, first_row, first_channel)
        finish_strips(epilogue, lower, part, first_row + BLOCK_M // 2, first_channel)
    else:
        layout: gl.constexpr = gl.BlockedLayout(
            [1, 8], [256 // BLOCK_N, BLOCK_N // 8], [gl.num_warps(), 1], [1, 0]
        )
        row = first_row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout))[:, None]
        channel = first_channel + gl.arange(0, BLOCK_N, gl.SliceLayout(0, layout))[None, :]
        finish_tile(epilogue, gl.convert_layout(acc.permute(1, 0), layout), part, row, channel)
