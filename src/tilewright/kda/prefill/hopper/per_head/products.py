"""The warpgroup that takes each chunk's norms, and its products `q k^T` and `k k^T` on the raw operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.per_head.squares import decays_between, diagonal_of, store_squares
from tilewright.kda.prefill.hopper.per_head.stages import (
    BOTH,
    RAW,
    HeadStage,
    HeadStages,
    by_operand,
    stage_at,
)
from tilewright.kda.prefill.hopper.step import clear_tail, in_bfloat16
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, is_prepared, segment_from
from tilewright.primitives.gluon import barrier, reinterpret
from tilewright.primitives.pipeline import arrive, state_at, wait
from tilewright.primitives.warp_matrices import HALF, TILE, WARPS, halves, renamed

OWN_ROWS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [32, 0], [0, 8], [0, 16], [0, 32], [0, 64]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[2 * CHUNK.value, DIM.value],
    )
)
"""A left operand in which each warp has k and q of the same 8 tokens. So one decay serves both products."""
PAIRS = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 8], [0, 16]],
        lane_bases=[[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[8, 0], [16, 0]],
        block_bases=[],
        shape=[CHUNK.value, CHUNK.value],
    )
)
"""Half of an accumulator's rows: each warp has all the pairs of 8 tokens."""


@gluon.jit
def multiply_segments(stages: HeadStages, tokens: Tokens, workers: Workers, duty: Duty, form: Form) -> None:
    """If the chunks are prepared already, it only converts q and k from float16 and clears their tails."""
    INPUT: gl.constexpr = tokens.k.data.dtype.element_ty
    step, count = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        step = segment.following
        for n in range(segment.chunks):
            stage, place = stage_at(stages, count), state_at(stages.loaded, count)
            wait(stages.loaded, place)
            in_bfloat16(reinterpret(stage.raw, INPUT, [2 * CHUNK, DIM], RAW))
            if segment.rows - n * CHUNK < CHUNK:
                clear_tail(stage.raw, segment.rows - n * CHUNK)
                fence_async_shared()
                barrier()
            if not is_prepared(workers):
                multiply_chunk(stage, tokens, form)
            arrive(stages.multiplied, place)
            count += 1


@gluon.jit
def multiply_chunk(stage: HeadStage, tokens: Tokens, form: Form) -> None:
    own = stage.raw.load(OWN_ROWS).reshape(2, WARPS, HALF, DIM).permute(1, 0, 2, 3).reshape(WARPS, TILE, DIM)
    left = renamed(own.reshape(2 * CHUNK, DIM), gl.DotOperandLayout(0, BOTH, 2))
    both = gl.zeros([2 * CHUNK, 2 * CHUNK], gl.float32, BOTH)
    both = warpgroup_mma(left, stage.raw.permute([1, 0]), both, use_acc=False, is_async=True)
    decay = decays_between(stage, PAIRS)
    with_k, with_q = by_operand(warpgroup_mma_wait(0, deps=[both, left])[0])
    kk, qk = by_row(with_k)
    store_squares(stage, tokens, form, (qk, kk), (diagonal_of(by_row(with_q)[1]), diagonal_of(kk)), decay)


@gluon.jit
def by_row(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Separates the rows of k from those of q. Each warp has 8 of either, for the same tokens."""
    k, q = halves(x.reshape(WARPS, TILE, CHUNK))
    return renamed(k.reshape(CHUNK, CHUNK), PAIRS), renamed(q.reshape(CHUNK, CHUNK), PAIRS)
