"""From a chunk's products `q k^T` and `k k^T` to the operands of one value head.

Both kernels that prepare chunks use these functions, so they give the same bits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import EPSILON
from tilewright.kda.intra_chunk.inverse import invert_chunk, rounding_error
from tilewright.kda.intra_chunk.norms import overshoots
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper.per_head.stages import LANES, HeadStage, as_system
from tilewright.primitives.gluon import barrier
from tilewright.primitives.warp_matrices import TILE, beside, filled, read_column, read_row, stacked


@gluon.jit
def pairs_in(LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column of each element of a square, ready to broadcast."""
    i, j = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))
    return i[:, None], j[None, :]


@gluon.jit
def diagonal_of(square: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = square.type.layout
    i, j = pairs_in(LAYOUT)
    return gl.sum(gl.where(i == j, square, 0.0), 1)


@gluon.jit
def decays_between(stage: HeadStage, LAYOUT: gl.constexpr) -> gl.tensor:
    """The decay from each column's token through each row's, and 0 above the diagonal.

    Each gate is floored, so the sums stay above -736, and their difference is right to 1e-4.
    """
    i, j = pairs_in(LAYOUT)
    later, earlier = (
        stage.log_decay.load(gl.SliceLayout(1, LAYOUT)),
        stage.log_decay.load(gl.SliceLayout(0, LAYOUT)),
    )
    return gl.exp2(gl.where(j <= i, later[:, None] - earlier[None, :], float("-inf")))


@gluon.jit
def store_squares(
    stage: HeadStage, tokens: Tokens, form: Form, squares: gl.tuple, norms: gl.tuple, decay: gl.tensor
) -> None:
    """Stores the norms' factors, qk and the triangular system. In either tuple, q's comes before k's."""
    BY_ROW: gl.constexpr = norms[0].type.layout
    beta = stage.beta.load(BY_ROW)
    q_factor, k_factor = inverse_norms(tokens, norms)
    stage.q_factor.store(q_factor)
    stage.k_factor.store(k_factor)
    store_system(stage, form, squares, decay, q_factor, beta * -1.0 * k_factor)
    if form.SOLVE_PARTS == 2:
        stage.erased.store(beta if tokens.NORMALIZE else beta * norms[1])


@gluon.jit
def inverse_norms(tokens: Tokens, norms: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """The factors of q and k, given their squared norms. q's includes the scale."""
    if tokens.NORMALIZE:
        return gl.rsqrt(norms[0] + EPSILON) * tokens.scale, gl.rsqrt(norms[1] + EPSILON)
    else:
        return gl.zeros_like(norms[0]) + tokens.scale, gl.zeros_like(norms[1]) + 1.0


@gluon.jit
def store_system(
    stage: HeadStage, form: Form, squares: gl.tuple, decay: gl.tensor, q_factor: gl.tensor, loss: gl.tensor
) -> None:
    """Stores qk, and the system: k k^T, with `loss` on its rows and the stage's `k_factor` on its columns."""
    qk = (squares[0] * decay * q_factor[:, None]).to(gl.bfloat16)
    system = squares[1] * decay * loss[:, None]  # the inverse never reads its diagonal
    barrier()

    stage.qk.store(qk)
    system *= stage.k_factor.load(gl.SliceLayout(0, decay.type.layout))[None, :]
    as_system(stage.solve).store(system.to(gl.float16))
    if form.SOLVE_PARTS == 2:
        as_system(stage.solve_rest).store(rounding_error(system, gl.float16))


@gluon.jit
def solve_chunk(stage: HeadStage, form: Form) -> gl.tensor:
    """One warp's part: the scan's factors and the inverse. Returns whether that has two parts."""
    store_factors(stage)
    if form.SOLVE_PARTS == 1:
        store_inverse(stage, 1)
        return False
    else:
        precise = overshoots(stage.erased)
        if precise:
            store_inverse(stage, 2)
        else:
            store_inverse(stage, 1)
        return precise


@gluon.jit
def store_factors(stage: HeadStage) -> None:
    log_decay, whole = stage.log_decay.load(LANES), stage.log_decay.slice(CHUNK - 1, 1).load(LANES)
    since_start = gl.exp2(log_decay)
    stage.recall.store(since_start * -1.0 * stage.k_factor.load(LANES))
    stage.read.store(since_start * stage.q_factor.load(LANES))
    stage.write.store(gl.exp2(whole - log_decay))


@gluon.jit
def store_inverse(stage: HeadStage, PARTS: gl.constexpr) -> None:
    first, corner, second = invert_chunk(
        quadrant(stage, 0, 0, PARTS), quadrant(stage, TILE, 0, PARTS), quadrant(stage, TILE, TILE, PARTS)
    )
    inverse = stacked(beside(first, filled(0.0, TILE, TILE)), beside(corner, second))
    solve = (inverse * read_column(stage.k_factor) * read_row(stage.beta)).reshape(CHUNK, CHUNK)
    stage.solve.store(solve.to(gl.bfloat16))
    if PARTS == 2:
        stage.solve_rest.store(rounding_error(solve, gl.bfloat16))


@gluon.jit
def quadrant(stage: HeadStage, ROW: gl.constexpr, COLUMN: gl.constexpr, PARTS: gl.constexpr) -> gl.tuple:
    first = as_system(stage.solve).slice(ROW, TILE).slice(COLUMN, TILE, dim=1)
    if PARTS == 2:
        return first, as_system(stage.solve_rest).slice(ROW, TILE).slice(COLUMN, TILE, dim=1)
    else:
        return (first,)
