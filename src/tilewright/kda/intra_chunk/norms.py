"""What each token has apart from the others: its norms, its beta, and its `q . k`. A warp takes 8 tokens."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import EPSILON, activate_betas
from tilewright.kda.intra_chunk.inputs import TOKENS, SharedInputs
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.primitives.gluon import any_lane
from tilewright.primitives.warp_matrices import (
    HALF,
    TILE,
    WARPS,
    filled,
    gram,
    halves,
    indices,
    renamed,
    sides,
    stacked,
)

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
ROUNDING = gl.constexpr(2.0**-6)
"""How far past 1 the squared norm of a unit key can be, once it is rounded to 16 bits."""


class Norms(NamedTuple):
    q_factor: gl.shared_memory_descriptor
    """The inverse of q's norm, times `scale`."""
    k_factor: gl.shared_memory_descriptor
    beta: gl.shared_memory_descriptor
    loss: gl.shared_memory_descriptor
    """`-beta * k_factor`"""
    erased: gl.shared_memory_descriptor
    """`beta |k|^2`, the share of the state along its key that the token erases."""
    own: gl.shared_memory_descriptor
    """Each token's `q . k`.

    Under steep gates it is nearly the whole output, so no decay's rounding touches it.
    """


@gluon.jit
def allocate_norms(SHAPE: gl.constexpr) -> Norms:
    """`SHAPE` is `[CHUNK]`, after any axis of stages."""
    return Norms(
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
        gl.allocate_shared_memory(gl.float32, SHAPE, VECTOR),
    )


@gluon.jit
def norms_in(norms: Norms, stage: gl.tensor) -> Norms:
    return Norms(
        norms.q_factor.index(stage),
        norms.k_factor.index(stage),
        norms.beta.index(stage),
        norms.loss.index(stage),
        norms.erased.index(stage),
        norms.own.index(stage),
    )


@gluon.jit
def find_norms(
    norms: Norms,
    inputs: SharedInputs,
    tokens: Tokens,
    raw_beta: gl.tensor,
    rows: gl.tensor,
    CHECKED: gl.constexpr,
) -> None:
    """`CHECKED` says whether `overshoots` will be asked."""
    # The norm of the rounded row, so that the key which updates the state is a unit vector.
    both = stacked(own_rows(inputs.q), own_rows(inputs.k)).to(gl.bfloat16)
    with_q, with_k = halves(gram(both, both, filled(0.0, TILE, TILE)))
    qq, qk = sides(with_q)
    _, kk = sides(with_k)
    q_factor = gl.full([CHUNK], 1.0, gl.float32, TOKENS)
    k_factor = q_factor
    if tokens.NORMALIZE:
        q_factor, k_factor = gl.rsqrt(diagonal(qq) + EPSILON), gl.rsqrt(diagonal(kk) + EPSILON)
    norms.q_factor.store(q_factor * tokens.scale)
    norms.k_factor.store(k_factor)
    beta = activate_betas(tokens.betas, raw_beta, gl.arange(0, CHUNK, TOKENS) < rows)
    norms.beta.store(beta)
    norms.loss.store(beta * -1.0 * k_factor)
    if CHECKED:
        norms.erased.store(beta if tokens.NORMALIZE else beta * diagonal(kk))
    norms.own.store(diagonal(qk))


@gluon.jit
def overshoots(shares: gl.shared_memory_descriptor) -> gl.tensor:
    """Whether some token erases more than there is, or less than nothing. NaN does neither.

    `shares` is each token's `beta |k|^2`.
    """
    erased = shares.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    return any_lane(gl.abs(erased - 0.5) > 0.5 + ROUNDING)


@gluon.jit
def own_rows(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Loads each warp's 8 rows, as half of a matrix."""
    half, _ = halves(filled(0.0, TILE, DIM))
    return tile.load(half.reshape(CHUNK, DIM).type.layout).reshape(WARPS, HALF, DIM)


@gluon.jit
def diagonal(squares: gl.tensor) -> gl.tensor:
    _, i, j = indices(squares)
    return renamed(gl.sum(gl.where(i == j, squares, 0.0), 2).reshape(CHUNK), TOKENS)
