"""One chunk of the scan, for 64 rows of the transposed state. The package's docstring has the equations."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.intra_chunk.inverse import rounding_error
from tilewright.kda.intra_chunk.norms import overshoots
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.consumers import release
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.per_head.stages import BOTH, by_operand, stage_at
from tilewright.kda.prefill.hopper.pipeline import ScanPipeline, tile_of
from tilewright.kda.prefill.hopper.step import BY_TOKEN, STATE, as_left
from tilewright.primitives.gluon import from_lane, late_zero, widened
from tilewright.primitives.pipeline import state_at, wait
from tilewright.primitives.warp_matrices import TILE, renamed

BY_WARPS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))


class Source(NamedTuple):
    form: Form
    overshot: gl.tensor
    """Points at the worker's flag `OVERSHOT`."""


@gluon.jit
def scan_on_raw_keys(
    state: gl.tensor,
    pipeline: ScanPipeline,
    source: Source,
    first: gl.tensor,
    end: gl.tensor,
    half: gl.tensor,
    alone: gl.tensor,
) -> gl.tensor:
    """Chunks that overshoot have a loop of their own, since a branch would slow the others' wgmmas."""
    if source.form.SOLVE_PARTS == 1:
        for count in range(first, end):
            wait(pipeline.full, state_at(pipeline.full, count))
            state = take_step(state, pipeline, count, half, False)
            release(pipeline, count, alone)
    else:
        precise = await_overshoot(pipeline, first)
        while first < end:
            for PRECISE in gl.static_range(2):
                while (first < end) & (precise == PRECISE):
                    precise = await_overshoot(pipeline, gl.minimum(first + 1, end - 1))
                    state = take_step(state, pipeline, first, half, PRECISE)
                    release(pipeline, first, alone)
                    if PRECISE:
                        gl.store(source.overshot, 1)
                    first += 1
    return state


@gluon.jit
def await_overshoot(pipeline: ScanPipeline, count: gl.tensor) -> gl.tensor:
    """Waits for the `count`-th chunk, and returns 1 if it overshoots and else 0."""
    wait(pipeline.full, state_at(pipeline.full, count))
    return from_lane(overshoots(stage_at(pipeline.operands, count).erased).to(gl.int32), 0)


@gluon.jit
def take_step(
    state: gl.tensor, pipeline: ScanPipeline, count: gl.tensor, half: gl.tensor, PRECISE: gl.constexpr
) -> gl.tensor:
    """Three products form the chain: `k @ S`, the solve and the update. All else runs in their shadow.

    A `PRECISE` step adds what rounding took from `solve @ y`, whose terms cancel on a repeated key.
    """
    chunk, tile = stage_at(pipeline.operands, count), tile_of(pipeline, count, half)
    decay = gl.exp2(as_row(chunk.log_decay.slice(CHUNK - 1, 1), STATE))
    state = warpgroup_mma_wait(0, deps=[state])  # nothing is in flight, but ptxas would add waits of its own
    held, both = as_left(state, BOTH), gl.zeros([WIDTH, 2 * CHUNK], gl.float32, BOTH)
    both = warpgroup_mma(held, chunk.raw.permute([1, 0]), both, use_acc=False, is_async=True)
    state = gl.fma(state, decay, late_zero())  # or ptxas would put this before the product that hides it
    v, recall = widened(tile.permute([1, 0]).load(BY_TOKEN)), as_row(chunk.recall, BY_TOKEN)

    recalled, output = by_operand(warpgroup_mma_wait(0, deps=[both, held])[0])
    y, zero = gl.fma(renamed(recalled, BY_TOKEN), recall, v), gl.zeros([WIDTH, CHUNK], gl.float32, BY_TOKEN)
    rounded, solve = as_left(y, BY_TOKEN), chunk.solve.permute([1, 0])
    u = warpgroup_mma(rounded, solve, zero, use_acc=False, is_async=True)
    if PRECISE:
        u = warpgroup_mma(rounded, chunk.solve_rest.permute([1, 0]), u, is_async=True)
        u = warpgroup_mma(as_left(y - y.to(gl.bfloat16).to(gl.float32), BY_TOKEN), solve, u, is_async=True)
    read, write = as_row(chunk.read, BY_TOKEN), as_row(chunk.write, BY_TOKEN)
    output = renamed(output, BY_TOKEN) * read
    u = warpgroup_mma_wait(0, deps=[u])

    plain, written = as_left(u, BY_TOKEN), as_left(u * write, STATE)
    output = warpgroup_mma(plain, chunk.qk.permute([1, 0]), output, is_async=True)
    state = warpgroup_mma(written, chunk.raw.slice(0, CHUNK), state, is_async=True)
    tile.permute([1, 0]).store(warpgroup_mma_wait(1, deps=[output]).to(tile.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def step_halfway_on_raw_keys(
    state: gl.tensor,
    pipeline: ScanPipeline,
    source: Source,
    count: gl.tensor,
    tile: gl.shared_memory_descriptor,
    own: gl.tensor,
) -> gl.tensor:
    """The state after the chunk's first 16 tokens. It is seldom wanted, so this takes no care for speed."""
    chunk = stage_at(pipeline.operands, count)
    before, solve = gl.convert_layout(state, BY_WARPS), chunk.solve.slice(0, TILE)
    recalled = product(
        before, chunk.raw.slice(0, CHUNK).permute([1, 0]), gl.zeros([WIDTH, CHUNK], gl.float32, BY_WARPS)
    )
    y = tile.permute([1, 0]).load(BY_WARPS).to(gl.float32) + recalled * as_row(chunk.recall, BY_WARPS)
    u = product(y, solve.permute([1, 0]), gl.zeros([WIDTH, TILE], gl.float32, BY_WARPS))
    if source.form.SOLVE_PARTS == 2:
        if overshoots(chunk.erased):
            u = product(y, chunk.solve_rest.slice(0, TILE).permute([1, 0]), u)
            u = product(rounding_error(y, gl.bfloat16), solve.permute([1, 0]), u)
    halfway = as_row(chunk.log_decay.slice(TILE - 1, 1), BY_WARPS)
    written = u * gl.exp2(halfway - as_row(chunk.log_decay.slice(0, TILE), BY_WARPS))
    return gl.convert_layout(product(written, chunk.raw.slice(0, TILE), before * gl.exp2(halfway)), STATE)


@gluon.jit
def product(left: gl.tensor, right: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    operand = gl.convert_layout(left.to(gl.bfloat16), gl.DotOperandLayout(0, BY_WARPS, 2))
    return mma_v2(operand, right.load(gl.DotOperandLayout(1, BY_WARPS, 2)), acc)


@gluon.jit
def as_row(vector: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, layout))[None, :]
