"""The warpgroup that takes each chunk's norms, and its products `q k^T` and `k k^T` on the raw operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import EPSILON
from tilewright.kda.intra_chunk.inverse import rounding_error
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.per_head.stages import (
    BOTH,
    RAW,
    HeadStage,
    as_system,
    by_operand,
    stage_at,
)
from tilewright.kda.prefill.hopper.step import clear_tail, in_bfloat16
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, segment_from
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
BY_ROW, BY_COLUMN = (gl.constexpr(gl.SliceLayout(axis, PAIRS.value)) for axis in (1, 0))


@gluon.jit
def multiply_segments(
    stages: HeadStage, tokens: Tokens, workers: Workers, duty: Duty, form: Form, count: gl.tensor
) -> None:
    """Takes the worker's chunks from the `count`-th. In a CTA with one half, it takes every other one."""
    step, end = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        first, step, end = end, segment.following, end + segment.chunks
        while count < end:
            place = state_at(stages.loaded, count)
            wait(stages.loaded, place)
            multiply_chunk(stage_at(stages, count), tokens, segment.rows - (count - first) * CHUNK, form)
            arrive(stages.multiplied, place)
            count += 3 - workers.halves


@gluon.jit
def multiply_chunk(stage: HeadStage, tokens: Tokens, rows: gl.tensor, form: Form) -> None:
    """Stores the norms, qk and the triangular system."""
    INPUT: gl.constexpr = tokens.k.data.dtype.element_ty
    in_bfloat16(reinterpret(stage.raw, INPUT, [2 * CHUNK, DIM], RAW))
    if rows < CHUNK:
        clear_tail(stage.raw, rows)
        fence_async_shared()
        barrier()
    own = stage.raw.load(OWN_ROWS).reshape(2, WARPS, HALF, DIM).permute(1, 0, 2, 3).reshape(WARPS, TILE, DIM)
    left = renamed(own.reshape(2 * CHUNK, DIM), gl.DotOperandLayout(0, BOTH, 2))
    both = gl.zeros([2 * CHUNK, 2 * CHUNK], gl.float32, BOTH)
    both = warpgroup_mma(left, stage.raw.permute([1, 0]), both, use_acc=False, is_async=True)
    i, j = gl.arange(0, CHUNK, BY_ROW)[:, None], gl.arange(0, CHUNK, BY_COLUMN)[None, :]
    # Each gate is floored, so these sums stay above -736, and their difference is right to 1e-4.
    between = stage.log_decay.load(BY_ROW)[:, None] - stage.log_decay.load(BY_COLUMN)[None, :]
    decay, beta = gl.exp2(gl.where(j <= i, between, float("-inf"))), stage.beta.load(BY_ROW)
    with_k, with_q = by_operand(warpgroup_mma_wait(0, deps=[both, left])[0])
    kk, qk = by_row(with_k)
    qq = diagonal_of(by_row(with_q)[1])
    store_norms(stage, tokens, qq, diagonal_of(kk), form)
    barrier()

    loss, k_factor = beta * -1.0 * stage.k_factor.load(BY_ROW), stage.k_factor.load(BY_COLUMN)
    stage.qk.store((qk * decay * stage.q_factor.load(BY_ROW)[:, None]).to(gl.bfloat16))
    system = kk * decay * loss[:, None] * k_factor[None, :]  # the inverse never reads its diagonal
    as_system(stage.solve).store(system.to(gl.float16))
    if form.SOLVE_PARTS == 2:
        as_system(stage.solve_rest).store(rounding_error(system, gl.float16))


@gluon.jit
def by_row(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Separates the rows of k from those of q. Each warp has 8 of either, for the same tokens."""
    k, q = halves(x.reshape(WARPS, TILE, CHUNK))
    return renamed(k.reshape(CHUNK, CHUNK), PAIRS), renamed(q.reshape(CHUNK, CHUNK), PAIRS)


@gluon.jit
def diagonal_of(square: gl.tensor) -> gl.tensor:
    i, j = gl.arange(0, CHUNK, BY_ROW)[:, None], gl.arange(0, CHUNK, BY_COLUMN)[None, :]
    return gl.sum(gl.where(i == j, square, 0.0), 1)


@gluon.jit
def store_norms(stage: HeadStage, tokens: Tokens, qq: gl.tensor, kk: gl.tensor, form: Form) -> None:
    q_factor, k_factor = gl.zeros_like(qq) + 1.0, gl.zeros_like(kk) + 1.0
    if tokens.NORMALIZE:
        q_factor, k_factor = gl.rsqrt(qq + EPSILON), gl.rsqrt(kk + EPSILON)
    stage.q_factor.store(q_factor * tokens.scale)
    stage.k_factor.store(k_factor)
    if form.SOLVE_PARTS == 2:
        beta = stage.beta.load(kk.type.layout)
        stage.erased.store(beta if tokens.NORMALIZE else beta * kk)
