"""The steps of both portable preparations that come before and after `decay_chunk`.

Throughout, `i` is the later token of a pair and `j` the earlier. `tiles` is either pass's record of sizes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import EPSILON, load_beta
from tilewright.kda.common.products import levels_of, separated
from tilewright.kda.common.rows import is_live, load_rows
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Span


class TokenFactors(NamedTuple):
    """Columns, with one number for each token."""

    q: tl.tensor
    """The inverse of q's norm, times the scale."""
    k: tl.tensor
    beta: tl.tensor


@triton.jit
def find_factors(
    tokens: Tokens, chunk: Span, head: tl.tensor, i: tl.tensor, tiles: tl.tuple, OPERAND: tl.constexpr
) -> TokenFactors:
    key_head = head.to(tl.int32) // tokens.group.to(tl.int32)
    return TokenFactors(
        inverse_norm(tokens.q, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE) * tokens.scale,
        inverse_norm(tokens.k, chunk, key_head, i, tiles, OPERAND, tokens.NORMALIZE),
        load_beta(tokens.betas, chunk.batch, chunk.start + i, head, is_live(chunk, i)),
    )


@triton.jit
def inverse_norm(
    x: Strided,
    chunk: Span,
    head: tl.tensor,
    token: tl.tensor,
    tiles: tl.tuple,
    OPERAND: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> tl.tensor:
    if NORMALIZE:
        # The norm of the rounded row, so that the key which updates the state is a unit vector.
        rows = load_rows(x, chunk, head, token, tl.arange(0, tiles.KEY_TILE)[None, :], tiles.K)
        rows = rows.to(tl.float32).to(OPERAND).to(tl.float32)
        return tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + EPSILON)
    else:
        return tl.full(token.shape, 1.0, tl.float32)


@triton.jit
def resolve(kk: tl.tensor, factors: TokenFactors, PRECISION: tl.constexpr) -> tl.tensor:
    """`lower (I - beta lower)^-1`, where `lower` is `-kk` between unit keys. It doubles the diagonal blocks.

    Both `(I - lower beta)^-1` and `(I - beta lower)^-1` follow from it without a division by beta.
    """
    i, j = tl.arange(0, kk.shape[0])[:, None], tl.arange(0, kk.shape[0])[None, :]
    lower, beta = kk * -factors.k * tl.trans(factors.k), factors.beta
    solve, beta_j = tl.where(separated(i, j, 0), lower, 0.0), tl.trans(beta)
    for level in range(1, levels_of(kk.shape[0])):
        corner = tl.where(separated(i, j, level), lower, 0.0)
        corner = tl.dot(solve * beta_j, corner, corner, input_precision=PRECISION)
        solve = tl.dot(corner, solve * beta, solve + corner, input_precision=PRECISION)
    return solve


@triton.jit
def store_solve(first: tl.tensor, rest: tl.tensor, solve: tl.tensor, SPLIT: tl.constexpr) -> None:
    """If it is `SPLIT`, `rest` gets what rounding took from `first`."""
    tl.store(first, solve)
    if SPLIT:
        tl.store(rest, solve - solve.to(first.dtype.element_ty).to(tl.float32))
