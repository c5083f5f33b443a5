"""A grouped product: `linear`'s pipeline and main loop, with a tile's height chosen on the device."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.gemm.common.operands import OperandArguments
from tilewright.gemm.hopper.main_loop import (
    LinearPipeline,
    accumulate,
    count_pieces,
    piece_of,
    piece_rows,
    tile_rows,
    zero_sums,
)
from tilewright.gemm.hopper.scales import WeightRows
from tilewright.moe.common.finish import ExpertEpilogue, load_factors
from tilewright.moe.common.work import ExpertTile, GroupedWork, count_tiles, expert_tile_at
from tilewright.moe.hopper.plan import Heights
from tilewright.moe.hopper.store import NextOrder, finish_piece, rows_in_tile
from tilewright.primitives.gluon import pinned, reinterpret, tma_load
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import (
    PipelineState,
    advance,
    allocate_barriers,
    first_state,
    wait,
)


class Depth(NamedTuple):
    """K's tiles, which `SPLITS` programs share. Each stores its sums in a copy of the target's `rows`."""

    k_tiles: gl.int64
    rows: gl.int64
    SPLITS: gl.constexpr
    TAIL: gl.constexpr
    """The slices of the last K tile, or 0 to multiply it whole."""


@gluon.constexpr_function
def count_heights(heights: Heights) -> int:
    return len(heights.rows)


@gluon.constexpr_function
def height_at(heights: Heights, n: int) -> int:
    return heights.rows[n] if n >= 0 else 0


@gluon.constexpr_function
def halvings(block_m: int, rows: int) -> int:
    return (block_m // rows).bit_length() - 1


@gluon.jit
def moe_hopper(
    x_map: gl.tensor,
    half_map: gl.tensor,
    quarter_map: gl.tensor,
    eighth_map: gl.tensor,
    weight_map: gl.tensor,
    weight: OperandArguments,
    work: GroupedWork,
    epilogue: ExpertEpilogue,
    order: NextOrder,
    depth: Depth,
    HEIGHTS: gl.constexpr,
    STAGES: gl.constexpr,
    SLICE: gl.constexpr,
) -> None:
    """Computes either product for one class of tiles, on a persistent grid.

    One producer warp loads with TMA, and one or two consumer warpgroups issue the MMAs. The first four maps
    are views of x, whose boxes have a whole tile's rows and those fractions of them.
    """
    weights = allocate_tiles(weight_map, STAGES)
    x, full = allocate_tiles(x_map, STAGES), allocate_barriers(STAGES, 1)
    pipeline = LinearPipeline(x, weights, full, full, allocate_barriers(STAGES, 1))
    x_maps = x_map, half_map, quarter_map, eighth_map
    pdl_launch_dependents(True)
    pdl_wait(True)
    tiles = count_tiles(work)
    gl.warp_specialize(
        [
            (consumer, (pipeline, weight, work, epilogue, order, tiles, depth, HEIGHTS, SLICE)),
            (producer, (pipeline, x_maps, weight_map, work, tiles, depth, HEIGHTS)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


@gluon.constexpr_function
def as_tiles(stages: int, box: list[int]) -> list[int]:
    return [stages, math.prod(box[:-1]), box[-1]]


@gluon.jit
def allocate_tiles(tensor_map: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates a matrix for each stage, which one of the map's boxes fills."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(tensor_map.layout.swizzle_byte_width, 16, rank=2)
    return gl.allocate_shared_memory(tensor_map.dtype, as_tiles(STAGES, tensor_map.block_shape), LAYOUT)


@gluon.jit
def load_box(
    tensor_map: gl.tensor,
    coordinates: gl.tuple,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    BOX: gl.constexpr = tensor_map.block_shape
    LAYOUT: gl.constexpr = tensor_map.layout
    tma_load(tensor_map, coordinates, full, reinterpret(tile, tensor_map.dtype, BOX, LAYOUT))


@gluon.jit
def segment_at(work: GroupedWork, depth: Depth, index: gl.tensor, tiles: gl.tensor) -> gl.tuple:
    """A tile, which of its splits this is, and that one's range of K tiles."""
    tile, k_tiles = expert_tile_at(work, index, tiles), depth.k_tiles.to(gl.int32)
    split = tile.n_tile % depth.SPLITS
    tile = ExpertTile(tile.expert, tile.first_row, tile.rows, tile.n_tile // depth.SPLITS)
    return tile, split, split * k_tiles // depth.SPLITS, (split + 1) * k_tiles // depth.SPLITS


@gluon.jit
def has_height(tile: ExpertTile, HEIGHTS: gl.constexpr, N: gl.constexpr) -> gl.tensor:
    return (tile.rows > height_at(HEIGHTS, N - 1)) & (tile.rows <= height_at(HEIGHTS, N))


@gluon.jit
def producer(
    pipeline: LinearPipeline,
    x_maps: gl.tuple,
    weight_map: gl.tensor,
    work: GroupedWork,
    tiles: gl.tensor,
    depth: Depth,
    HEIGHTS: gl.constexpr,
) -> None:
    state = first_state(PRODUCER=True)
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        tile, _, first, end = segment_at(work, depth, index, tiles)
        for n in gl.static_range(count_heights(HEIGHTS)):
            if has_height(tile, HEIGHTS, n):
                state = load_tile(
                    pipeline, x_maps, weight_map, tile, first, end, state, height_at(HEIGHTS, n)
                )


@gluon.jit
def load_tile(
    pipeline: LinearPipeline,
    x_maps: gl.tuple,
    weight_map: gl.tensor,
    tile: ExpertTile,
    first: gl.tensor,
    end: gl.tensor,
    state: PipelineState,
    ROWS: gl.constexpr,
) -> PipelineState:
    """x's rows past the tile's lie outside its maps, so they become zeros and are never read."""
    BLOCK_M: gl.constexpr = pipeline.x.shape[1]
    BLOCK_N: gl.constexpr = pipeline.weights.shape[1]
    BLOCK_K: gl.constexpr = pipeline.x.shape[2]
    WIDTH: gl.constexpr = pipeline.weights.shape[2]
    for k_tile in range(first, end):
        full, weights = pipeline.full.index(state.stage), pipeline.weights.index(state.stage)
        wait(pipeline.empty, state)
        mbarrier.expect(full, 2 * (ROWS * BLOCK_K + BLOCK_N * WIDTH))
        load_box(
            weight_map, (tile.expert, tile.n_tile * (BLOCK_N // 16), 0, 0, k_tile * WIDTH), full, weights
        )
        for piece in gl.static_range(count_pieces(ROWS)):
            x_map = x_maps[halvings(BLOCK_M, piece_rows(ROWS, piece))]
            corner = (
                tile.first_row + tile.rows,
                BLOCK_M - tile.rows + piece * piece_rows(ROWS, 0),
                k_tile * BLOCK_K,
            )
            load_box(x_map, corner, full, piece_of(pipeline.x, state.stage, ROWS, piece))
        state = advance(state, pipeline.empty)
    return state


@gluon.jit
def consumer(
    pipeline: LinearPipeline,
    weight: OperandArguments,
    work: GroupedWork,
    epilogue: ExpertEpilogue,
    order: NextOrder,
    tiles: gl.tensor,
    depth: Depth,
    HEIGHTS: gl.constexpr,
    SLICE: gl.constexpr,
) -> None:
    DRAINS: gl.constexpr = count_heights(HEIGHTS) > 1
    BY_ROW: gl.constexpr = gl.SliceLayout(1, zero_sums(pipeline, 8).type.layout)
    BLOCK_N: gl.constexpr = pipeline.weights.shape[1]
    state = first_state(PRODUCER=False)
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        tile, split, first, end = segment_at(work, depth, index, tiles)
        row, exists = rows_in_tile(epilogue, tile.n_tile, pinned(gl.arange(0, BLOCK_N, BY_ROW)))
        factors = load_factors(epilogue, tile.expert, row, exists, split == 0)
        stored = ExpertTile(
            tile.expert, tile.first_row + split * depth.rows.to(gl.int32), tile.rows, tile.n_tile
        )
        rows = WeightRows(
            tile.expert, rows_in_tile(epilogue, tile.n_tile, pinned(tile_rows(pipeline, SLICE)))[0]
        )
        for n in gl.static_range(count_heights(HEIGHTS)):
            if has_height(tile, HEIGHTS, n):
                sums, state = accumulate(
                    pipeline,
                    weight,
                    rows,
                    first,
                    end,
                    state,
                    SLICE,
                    height_at(HEIGHTS, n),
                    DRAINS,
                    depth.TAIL,
                )
                for piece in gl.static_range(len(sums)):
                    finish_piece(epilogue, order, stored, sums[piece], factors, piece * sums[0].shape[1])
