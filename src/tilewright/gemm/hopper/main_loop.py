"""The main loop of the `hopper` products, which `linear` and `moe` share."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.gemm.common.operands import OperandArguments
from tilewright.gemm.hopper.scales import WeightRows, fetch_scales, rows_of_runs
from tilewright.gemm.hopper.weights import run_layout, upcast
from tilewright.primitives.gluon import reinterpret
from tilewright.primitives.pipeline import PipelineState, advance, arrive, release_previous, wait


class LinearPipeline(NamedTuple):
    """The stages in shared memory, and their barriers. Every field has a leading axis of stages."""

    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    """Plain elements, or codes as 16-bit halves of words."""
    full: gl.shared_memory_descriptor
    """The barriers that complete when TMA has filled a stage."""
    ready: gl.shared_memory_descriptor
    """The barriers that complete when x is in order too. If it arrives in order, they are those of `full`."""
    empty: gl.shared_memory_descriptor
    """The barriers that complete when the product is done with a stage."""


@gluon.constexpr_function
def piece_rows(rows: int, piece: int) -> int:
    """A tensor's sizes are powers of two, so a tile's rows are one such *piece*, or the sum of two."""
    first = 1 << rows.bit_length() - 1
    return rows - first if piece else first


@gluon.constexpr_function
def count_pieces(rows: int) -> int:
    return rows.bit_count()


@gluon.jit
def piece_of(
    x: gl.shared_memory_descriptor, stage: gl.tensor, ROWS: gl.constexpr, PIECE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A piece of a stage's x. Each is a tile of its own, so that one TMA box fills it."""
    HEIGHT: gl.constexpr = piece_rows(ROWS, PIECE)
    IN_STAGE: gl.constexpr = x.shape[1] // HEIGHT
    if IN_STAGE == 1:
        return x.index(stage)
    else:
        SHAPE: gl.constexpr = [x.shape[0] * IN_STAGE, HEIGHT, x.shape[2]]
        LAYOUT: gl.constexpr = x.layout
        pieces = reinterpret(x, x.dtype, SHAPE, LAYOUT)
        return pieces.index(stage * IN_STAGE + PIECE * piece_rows(ROWS, 0) // HEIGHT)


@gluon.jit
def tile_rows(pipeline: LinearPipeline, SLICE: gl.constexpr) -> gl.tensor:
    """The indices of a tile's weight rows, from which to make a `WeightRows`."""
    return rows_of_runs(run_layout(pipeline.weights.shape[1], SLICE // 16, gl.num_warps()))


@gluon.jit
def accumulate(
    pipeline: LinearPipeline,
    weight: OperandArguments,
    rows: WeightRows,
    first: gl.tensor,
    end: gl.tensor,
    state: PipelineState,
    SLICE: gl.constexpr,
    ROWS: gl.constexpr,
    DRAINS: gl.constexpr = False,
    TAIL: gl.constexpr = 0,
) -> tuple[gl.tuple, PipelineState]:
    """Multiplies the K tiles from `first` to `end` with `ROWS` rows of x, and returns each piece's sums.

    One slice is in the tensor cores while the next is upcast, so a stage is freed one slice late. A loop that
    `DRAINS` waits for its products in every K tile instead. In a kernel with several loops, ptxas otherwise
    gives each one's sums registers of their own. Unless `TAIL` is 0, the last K tile has only so many slices.
    """
    SLICES: gl.constexpr = pipeline.x.shape[2] // SLICE
    sums: gl.tuple = ()
    for piece in gl.static_range(count_pieces(ROWS)):
        sums += (zero_sums(pipeline, piece_rows(ROWS, piece)),)
    upcoming = stage_scales(pipeline, weight, rows, first, SLICE)
    for k_tile in range(first, end - (TAIL > 0)):
        scales, upcoming = upcoming, stage_scales(pipeline, weight, rows, k_tile + 1, SLICE)
        sums, state = multiply_stage(
            pipeline, weight, scales, sums, state, k_tile > first, SLICES, ROWS, DRAINS
        )
    if TAIL > 0:
        sums, state = multiply_stage(
            pipeline, weight, upcoming, sums, state, end - 1 > first, TAIL, ROWS, DRAINS
        )
    if not DRAINS:
        sums = awaited(sums, 0)
        release_previous(pipeline.empty, state, True)
    return sums, state


@gluon.jit
def multiply_stage(
    pipeline: LinearPipeline,
    weight: OperandArguments,
    scales: gl.tuple,
    sums: gl.tuple,
    state: PipelineState,
    holds_previous: gl.tensor,
    SLICES: gl.constexpr,
    ROWS: gl.constexpr,
    DRAINS: gl.constexpr,
) -> tuple[gl.tuple, PipelineState]:
    """Multiplies a stage's first `SLICES` slices. `scales` has an entry for each of its slices."""
    SLICE: gl.constexpr = pipeline.x.shape[2] // len(scales)
    WIDTH: gl.constexpr = pipeline.weights.shape[2] // len(scales)
    weights = pipeline.weights.index(state.stage)
    wait(pipeline.ready, state)
    for n in gl.static_range(SLICES):
        left = weights.slice(n * WIDTH, WIDTH, 1)
        if weight.FORMAT != "plain":
            left = upcast(left, weight, scales[n], gl.DotOperandLayout(0, sums[0].type.layout, 2))
        sums = multiply_slice(left, pipeline.x, state.stage, sums, n * SLICE, SLICE, ROWS)
        if n == 0 and not DRAINS:
            release_previous(pipeline.empty, state, holds_previous)
    if DRAINS:
        sums = awaited(sums, 0)
        arrive(pipeline.empty, state)
    return sums, advance(state, pipeline.empty)


@gluon.jit
def zero_sums(pipeline: LinearPipeline, HEIGHT: gl.constexpr) -> gl.tensor:
    BLOCK_N: gl.constexpr = pipeline.weights.shape[1]
    return gl.zeros(
        [BLOCK_N, HEIGHT],
        gl.float32,
        gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, HEIGHT, 16]),
    )


@gluon.jit
def multiply_slice(
    left: gl.tensor,
    x: gl.shared_memory_descriptor,
    stage: gl.tensor,
    sums: gl.tuple,
    FIRST: gl.constexpr,
    SLICE: gl.constexpr,
    ROWS: gl.constexpr,
) -> gl.tuple:
    """Starts a slice's products, and waits for those of the slice before."""
    started: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        right = piece_of(x, stage, ROWS, piece).slice(FIRST, SLICE, 1).permute([1, 0])
        operand = left
        if piece > 0 and isinstance(left, gl.tensor):
            operand = gl.convert_layout(
                left, gl.DotOperandLayout(0, sums[piece].type.layout, 2), assert_trivial=True
            )
        started += (warpgroup_mma(operand, right, sums[piece], is_async=True),)
    return awaited(started, len(sums))


@gluon.jit
def awaited(sums: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    if len(sums) == 1:
        return (warpgroup_mma_wait(PENDING, deps=[sums[0]]),)
    else:
        return warpgroup_mma_wait(PENDING, deps=[sums[0], sums[1]])


@gluon.jit
def stage_scales(
    pipeline: LinearPipeline,
    weight: OperandArguments,
    rows: WeightRows,
    k_tile: gl.tensor,
    SLICE: gl.constexpr,
) -> gl.tuple:
    """Fetches a K tile's scales, as one tensor for each slice. They are fetched one K tile ahead."""
    BLOCK_K: gl.constexpr = pipeline.x.shape[2]
    scales: gl.tuple = ()
    for first in gl.static_range(0, BLOCK_K, SLICE):
        if weight.GROUP == 0:
            scales += (k_tile,)  # a stand-in: Triton has no None in a tuple
        else:
            scales += (fetch_scales(weight, rows, k_tile * BLOCK_K + first, SLICE),)
    return scales
