"""The product: persistent CTAs, in which one warp loads with TMA and one or two warpgroups multiply.

It computes the transpose, weights times activations, because only wgmma's left operand can come from
registers. That also lets a tile have as few as 16 rows of the output.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from tilewright.gemm.hopper.weights import fetch_scales, run_layout, upcast
from tilewright.gemm.stages.ending import Ending, finish_tile
from tilewright.gemm.stages.factors import Source
from tilewright.gemm.stages.work import Piece, Work, count_pieces, piece_at
from tilewright.runtime.gluon import allocate_barriers, barrier, tma_load
from tilewright.runtime.overlap import await_previous


class Ring(NamedTuple):
    """Every field has a leading axis of stages."""

    x: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    """Plain elements, or codes as 16-bit halves of words."""
    loaded: gl.shared_memory_descriptor
    """Completes when TMA has filled the stage."""
    used: gl.shared_memory_descriptor
    """Completes when the product is done with it."""


class Cursor(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor
    """Flips with each lap of the ring."""


@gluon.jit
def linear_hopper(
    x_map: gl.tensor,
    weight_map: gl.tensor,
    weight: Source,
    work: Work,
    ending: Ending,
    STAGES: gl.constexpr,
    SLICE: gl.constexpr,
) -> None:
    """A slice is the elements along K that one group of wgmmas takes. A stage holds at least two."""
    ring = Ring(
        allocate_stages(x_map, STAGES),
        allocate_stages(weight_map, STAGES),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
    )
    gl.warp_specialize(
        [
            (multiply, (ring, weight, work, ending, SLICE)),
            (load_stages, (ring, x_map, weight_map, work, weight.FORMAT != "plain")),
        ],
        worker_num_warps=[1],
        worker_num_regs=[40],
    )


@gluon.jit
def allocate_stages(tensor_map: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [STAGES, tensor_map.block_shape[0], tensor_map.block_shape[1]]
    return gl.allocate_shared_memory(tensor_map.dtype, SHAPE, tensor_map.layout)


@gluon.jit
def advance(ring: Ring, cursor: Cursor) -> Cursor:
    wraps = cursor.stage == ring.x.shape[0] - 1
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def load_stages(ring: Ring, x_map: gl.tensor, weight_map: gl.tensor, work: Work, EARLY: gl.constexpr) -> None:
    """With `EARLY`, the previous kernel is the one that readies x: weights need not wait for it."""
    ahead = 0
    if EARLY:
        piece = piece_at(work, gl.program_id(0))
        ahead = gl.minimum(piece.end - piece.first, ring.x.shape[0])
        for stage in range(ahead):
            load_weights(ring, weight_map, piece, piece.first + stage, stage)
    await_previous(True)

    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # a new barrier counts as having completed phase 1
    for index in range(gl.program_id(0), count_pieces(work), gl.num_programs(0)):
        piece = piece_at(work, index)
        for step in range(piece.first, piece.end):
            mbarrier.wait(ring.used.index(cursor.stage), cursor.phase)
            if ahead > 0:
                ahead -= 1
            else:
                load_weights(ring, weight_map, piece, step, cursor.stage)
            corner = [piece.m_tile * ring.x.shape[1], step * ring.x.shape[2]]
            tma_load(x_map, corner, ring.loaded.index(cursor.stage), ring.x.index(cursor.stage))
            cursor = advance(ring, cursor)


@gluon.jit
def load_weights(ring: Ring, weight_map: gl.tensor, piece: Piece, step: gl.tensor, stage: gl.tensor) -> None:
    """The stage's barrier also expects its activations."""
    x, weights, loaded = ring.x.index(stage), ring.weights.index(stage), ring.loaded.index(stage)
    mbarrier.expect(loaded, 2 * (x.shape[0] * x.shape[1] + weights.shape[0] * weights.shape[1]))
    tma_load(weight_map, [piece.n_tile * weights.shape[0], step * weights.shape[1]], loaded, weights)


@gluon.jit
def multiply(ring: Ring, weight: Source, work: Work, ending: Ending, SLICE: gl.constexpr) -> None:
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    for index in range(gl.program_id(0), count_pieces(work), gl.num_programs(0)):
        piece = piece_at(work, index)
        acc, cursor = accumulate(ring, weight, piece, cursor, SLICE)
        finish_strips(ending, acc, piece.split, piece.m_tile * acc.shape[1], piece.n_tile * acc.shape[0])


@gluon.jit
def accumulate(
    ring: Ring, weight: Source, piece: Piece, cursor: Cursor, SLICE: gl.constexpr
) -> tuple[gl.tensor, Cursor]:
    """One slice is in the tensor cores while the next is upcast, so a stage is freed one slice late."""
    ROWS: gl.constexpr = ring.x.shape[1]
    CHANNELS: gl.constexpr = ring.weights.shape[1]
    SLICES: gl.constexpr = ring.x.shape[2] // SLICE
    WIDTH: gl.constexpr = ring.weights.shape[2] // SLICES
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, ROWS, 16])
    acc = gl.zeros([CHANNELS, ROWS], gl.float32, SUMS)
    upcoming = stage_scales(ring, weight, piece, piece.first, SLICE)
    for step in range(piece.first, piece.end):
        scales, upcoming = upcoming, stage_scales(ring, weight, piece, step + 1, SLICE)
        x, weights = ring.x.index(cursor.stage), ring.weights.index(cursor.stage)
        mbarrier.wait(ring.loaded.index(cursor.stage), cursor.phase)
        for n in gl.static_range(SLICES):
            left = weights.slice(n * WIDTH, WIDTH, 1)
            if weight.FORMAT != "plain":
                left = upcast(left, weight, scales[n], gl.DotOperandLayout(0, SUMS, 2))
            right = x.slice(n * SLICE, SLICE, 1).permute([1, 0])
            acc = warpgroup_mma_wait(1, deps=[warpgroup_mma(left, right, acc, is_async=True)])
            if n == 0:
                release_previous(ring, cursor, step > piece.first)
        cursor = advance(ring, cursor)
    acc = warpgroup_mma_wait(0, deps=[acc])
    release_previous(ring, cursor, True)
    return acc, cursor


@gluon.jit
def stage_scales(ring: Ring, weight: Source, piece: Piece, step: gl.tensor, SLICE: gl.constexpr) -> gl.tuple:
    """One tensor for each slice. They are fetched a step ahead, since their rows are too narrow for TMA."""
    CHANNELS: gl.constexpr = ring.weights.shape[1]
    DEPTH: gl.constexpr = ring.x.shape[2]
    RUNS: gl.constexpr = run_layout(CHANNELS, SLICE // 16, gl.num_warps())
    scales = ()
    for first in gl.static_range(0, DEPTH, SLICE):
        if weight.FORMAT == "plain" or weight.FORMAT == "int8":
            scales = scales + (step,)  # a stand-in: Triton has no None in a tuple
        else:
            scales = scales + (fetch_scales(weight, piece.n_tile * CHANNELS, step * DEPTH + first, RUNS),)
    return scales


@gluon.jit
def release_previous(ring: Ring, cursor: Cursor, pred: gl.tensor) -> None:
    barrier()  # one thread arrives for all warps
    mbarrier.arrive(
        ring.used.index(gl.where(cursor.stage == 0, ring.x.shape[0], cursor.stage) - 1), pred=pred
    )


@gluon.jit
def finish_strips(
    ending: Ending, acc: gl.tensor, split: gl.tensor, first_row: gl.tensor, first_channel: gl.tensor
) -> None:
    """Transposes through shared memory, a vector for each thread at a time, so that accesses coalesce."""
    CHANNELS: gl.constexpr = acc.shape[0]
    ROWS: gl.constexpr = acc.shape[1]
    if 8 * 32 * gl.num_warps() < ROWS * CHANNELS:
        upper, lower = acc.reshape(CHANNELS, 2, ROWS // 2).permute(0, 2, 1).split()
        finish_strips(ending, upper, split, first_row, first_channel)
        finish_strips(ending, lower, split, first_row + ROWS // 2, first_channel)
    else:
        layout: gl.constexpr = gl.BlockedLayout(
            [1, 8], [256 // CHANNELS, CHANNELS // 8], [gl.num_warps(), 1], [1, 0]
        )
        row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        channel = first_channel + gl.arange(0, CHANNELS, gl.SliceLayout(0, layout))[None, :]
        finish_tile(ending, gl.convert_layout(acc.permute(1, 0), layout), split, row, channel)
