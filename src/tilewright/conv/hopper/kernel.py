"""The implicit GEMM: persistent CTAs, in which one warp loads with TMA and one or two warpgroups multiply.

A tap is the same tile of the input, shifted in time. TMA fills what lies outside the input with zeros, which
is the padding.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from tilewright.conv.common.work import ConvWork, TileCoordinates, packed_matrix, tile_at
from tilewright.epilogues.store import EpilogueArguments, finish_tile
from tilewright.primitives.gluon import powers_of_two, tma_load
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import (
    PipelineState,
    advance,
    allocate_barriers,
    allocate_stages,
    first_state,
    release_previous,
    wait,
)


class ConvPipeline(NamedTuple):
    """The stages in shared memory, and their barriers. Every field has a leading axis of stages."""

    x: gl.shared_memory_descriptor
    weights: tuple[gl.shared_memory_descriptor, ...]
    """A tile of weights for each of the output tile's accumulators."""
    full: gl.shared_memory_descriptor
    """The barriers that complete when TMA has filled a stage."""
    empty: gl.shared_memory_descriptor
    """The barriers that complete when the product is done with a stage."""


@gluon.jit
def conv_hopper(
    x_map: gl.tensor,
    wide_map: gl.tensor,
    narrow_map: gl.tensor,
    work: ConvWork,
    epilogue: EpilogueArguments,
    STAGES: gl.constexpr,
    BLOCK_N: gl.constexpr,
    INPUTS_FIRST: gl.constexpr,
    STRIP: gl.constexpr,
) -> None:
    """Computes a convolution and its epilogue, on a persistent grid with a CTA for each place on the chip.

    One producer warp loads with TMA, and one or two consumer warpgroups issue the MMAs. Both weight maps view
    the packed weight, with boxes as wide as the tile's accumulators. `narrow_map` can be None.
    """
    maps, weights = (wide_map,), (allocate_stages(wide_map, STAGES),)
    if narrow_map is not None:
        maps, weights = maps + (narrow_map,), weights + (allocate_stages(narrow_map, STAGES),)
    pipeline = ConvPipeline(
        allocate_stages(x_map, STAGES), weights, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1)
    )
    gl.warp_specialize(
        [
            (consumer, (pipeline, work, epilogue, BLOCK_N, INPUTS_FIRST, STRIP)),
            (producer, (pipeline, x_map, maps, work, BLOCK_N, INPUTS_FIRST)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


@gluon.jit
def producer(
    pipeline: ConvPipeline,
    x_map: gl.tensor,
    maps: gl.tuple,
    work: ConvWork,
    BLOCK_N: gl.constexpr,
    INPUTS_FIRST: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = pipeline.x.shape[2]
    BLOCK_K: gl.constexpr = pipeline.x.shape[3]
    stride, size_k = work.stride.to(gl.int32), work.k_tiles.to(gl.int32) * BLOCK_K
    matrix_rows = maps[0].shape[0] // (work.taps * work.groups).to(gl.int32)
    state = first_state(PRODUCER=True)
    pdl_wait(True)
    pdl_launch_dependents(True)
    for index in range(gl.program_id(0), work.tiles.to(gl.int32), gl.num_programs(0)):
        tile = tile_at(work, index)
        for tap in range(tile.taps):
            # A row of x's map holds `stride` samples.
            shift = tile.first_shift + tap * tile.shift
            sample = (shift % stride + stride) % stride
            row = tile.row_tile * BLOCK_M + (shift - sample) // stride
            column = (sample * work.groups.to(gl.int32) + tile.group) * size_k
            top = packed_matrix(work, tile, tap) * matrix_rows
            for c in range(0, size_k, BLOCK_K):
                full = pipeline.full.index(state.stage)
                wait(pipeline.empty, state)
                mbarrier.expect(
                    full, pipeline.x.dtype.primitive_bitwidth // 8 * BLOCK_K * (BLOCK_M + BLOCK_N)
                )
                tma_load(x_map, [tile.batch, row, column + c], full, pipeline.x.index(state.stage))
                n = tile.channel_tile * BLOCK_N
                for part in gl.static_range(len(maps)):
                    target = pipeline.weights[part].index(state.stage)
                    tma_load(maps[part], [top + c, n] if INPUTS_FIRST else [top + n, c], full, target)
                    n += target.shape[1 if INPUTS_FIRST else 0]
                state = advance(state, pipeline.empty)


@gluon.jit
def consumer(
    pipeline: ConvPipeline,
    work: ConvWork,
    epilogue: EpilogueArguments,
    BLOCK_N: gl.constexpr,
    INPUTS_FIRST: gl.constexpr,
    STRIP: gl.constexpr,
) -> None:
    state = first_state(PRODUCER=False)
    pdl_wait(True)
    for index in range(gl.program_id(0), work.tiles.to(gl.int32), gl.num_programs(0)):
        tile = tile_at(work, index)
        sums, state = accumulate(pipeline, tile.taps * work.k_tiles.to(gl.int32), state, INPUTS_FIRST)
        n = tile.channel_tile * BLOCK_N
        for part in gl.static_range(len(sums)):
            finish_strips(epilogue, work, tile, sums[part], n, STRIP)
            n += sums[part].shape[1]


@gluon.jit
def accumulate(
    pipeline: ConvPipeline, iterations: gl.tensor, state: PipelineState, INPUTS_FIRST: gl.constexpr
) -> tuple[gl.tuple, PipelineState]:
    """Runs the main loop for one tile.

    An iteration's MMAs are issued before the previous one's are awaited, so a stage is freed one iteration
    late.
    """
    BLOCK_M: gl.constexpr = pipeline.x.shape[2]
    BLOCK_K: gl.constexpr = pipeline.x.shape[3]
    PARTS: gl.constexpr = len(pipeline.weights)
    sums = ()
    for part in gl.static_range(PARTS):
        sums = sums + (
            zeros(BLOCK_M, pipeline.weights[part].shape[2 if INPUTS_FIRST else 1], pipeline.x.dtype),
        )
    for iteration in range(iterations):
        wait(pipeline.full, state)
        x = pipeline.x.index(state.stage).reshape([BLOCK_M, BLOCK_K])
        issued = ()
        for part in gl.static_range(PARTS):
            weights = pipeline.weights[part].index(state.stage)
            right = weights if INPUTS_FIRST else weights.permute([1, 0])
            issued = issued + (warpgroup_mma(x, right, sums[part], is_async=True),)
        sums = await_sums(issued, PARTS)
        release_previous(pipeline.empty, state, iteration > 0)
        state = advance(state, pipeline.empty)
    sums = await_sums(sums, 0)
    release_previous(pipeline.empty, state, iterations > 0)
    return sums, state


@gluon.jit
def zeros(BLOCK_M: gl.constexpr, WIDTH: gl.constexpr, OPERAND: gl.constexpr) -> gl.tensor:
    DEPTH: gl.constexpr = 256 // OPERAND.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, WIDTH, DEPTH])
    return gl.zeros([BLOCK_M, WIDTH], gl.float32, layout)


@gluon.jit
def await_sums(sums: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    done = warpgroup_mma_wait(PENDING, deps=sums)
    return (done,) if len(sums) == 1 else done


@gluon.jit
def finish_strips(
    epilogue: EpilogueArguments,
    work: ConvWork,
    tile: TileCoordinates,
    acc: gl.tensor,
    n: gl.tensor,
    STRIP: gl.constexpr,
) -> None:
    """The weight's channels were interleaved, so each thread holds whole vectors: nothing is transposed."""
    BLOCK_M: gl.constexpr = acc.shape[0]
    WIDTH: gl.constexpr = acc.shape[1]
    if WIDTH > STRIP:
        left, right = acc.reshape(BLOCK_M, 2, WIDTH // 2).permute(0, 2, 1).split()
        finish_strips(epilogue, work, tile, left, n, STRIP)
        finish_strips(epilogue, work, tile, right, n + WIDTH // 2, STRIP)
    else:
        VECTOR: gl.constexpr = 128 // epilogue.outputs[0].dtype.element_ty.primitive_bitwidth
        layout: gl.constexpr = strip_layout(BLOCK_M, WIDTH, VECTOR, gl.num_warps())
        pairs = acc.reshape(BLOCK_M, WIDTH // (4 * VECTOR), VECTOR // 2, 4, 2)
        ordered = pairs.permute(0, 1, 3, 2, 4).reshape(BLOCK_M, WIDTH)
        row = tile.row_tile * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout))[:, None]
        channels = work.vectors * epilogue.VECTOR
        first = tile.group * channels
        column = first + n + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
        strip = gl.convert_layout(ordered, layout, assert_trivial=True)
        finish_tile(epilogue, strip, tile.batch, row * work.phases + tile.phase, column, first + channels)


@gluon.constexpr_function
def strip_layout(rows: int, width: int, vector: int, warps: int) -> gl.DistributedLinearLayout:
    """Rows are spread as in wgmma's sums."""
    registers = [[0, n] for n in (*powers_of_two(1, vector), *powers_of_two(4 * vector, width))]
    registers += [[n, 0] for n in (8, *powers_of_two(16 * warps, rows))]
    lanes = [[0, vector], [0, 2 * vector], [1, 0], [2, 0], [4, 0]]
    across_warps = [[n, 0] for n in powers_of_two(16, 16 * warps)]
    return gl.DistributedLinearLayout(registers, lanes, across_warps, [], [rows, width])
