"""Turns raw chunks into the scan's operands, in place in shared memory. One warp takes one chunk.

docs/kda-kernel.md derives the steps. Throughout, `i` is the later token of a pair and `j` the earlier.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.hopper.operands import CHUNK, DIM, Operands
from tilewright.kda.hopper.warp_tiles import (
    accumulator_layout,
    as_row,
    diagonal,
    dot,
    filled,
    gram,
    indices,
    read,
    right_layout,
    scaled,
    write,
)
from tilewright.kda.stages.gates import EPSILON, LIFT

SLICE = gl.constexpr(32)
"""Channels in registers at a time. This many fit the 128 registers that four CTAs on an SM can have."""
HALF = gl.constexpr(CHUNK // 2)
CENTRE = gl.constexpr(80.0)
"""Half a chunk decays by at most 7 * 23 bits after its first token. This centres that in bf16's range."""


class RawBlock(NamedTuple):
    """Views of the buffers of `Operands.q`, `.k` and `.w`, before they are overwritten."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    gates: gl.shared_memory_descriptor
    """Lifted log decays, in float16."""


class Products(NamedTuple):
    """Sums over channels of `q_i k_j` and of `k_i k_j`, each decayed from token j to token i."""

    qk: gl.tensor
    kk: gl.tensor


@gluon.jit
def prepare_chunks(
    raw: RawBlock, operands: Operands, beta: gl.tensor, scale: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    _, i, j = indices(CHUNK)
    q_factor, k_factor, own = undecayed_products(raw, NORMALIZE)
    q_factor *= scale

    products = decay_channels(raw, operands, q_factor)
    write(operands.qk, gl.where(j < i, products.qk, gl.where(j == i, own, 0.0)) * q_factor)

    k_factor_j = as_row(k_factor)
    inverse = invert(gl.where(j < i, products.kk * (-beta * k_factor) * k_factor_j, 0.0))
    solve = inverse * k_factor * as_row(beta)
    SPLIT: gl.constexpr = len(operands.solve) == 2
    write(operands.solve[0], solve)
    if SPLIT:
        write(operands.solve[1], rounding_error(solve))
    apply_solve(solve * -k_factor_j, operands.w, SPLIT)


@gluon.jit
def undecayed_products(raw: RawBlock, NORMALIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each token's inverse norms of q and k, and its `q . k`.

    Under steep gates that product is nearly the whole output, so it is kept clear of the decays' roundings.
    """
    zero = filled(0.0, CHUNK, CHUNK)
    qq, kk, qk = zero, zero, zero
    for first in gl.static_range(0, DIM, SLICE):
        # The norm of the rounded row, so that the key which updates the state is a unit vector.
        q = read(raw.q.slice(first, SLICE, 1), accumulator_layout(gl.num_warps())).to(gl.bfloat16)
        k = read(raw.k.slice(first, SLICE, 1), accumulator_layout(gl.num_warps())).to(gl.bfloat16)
        qq, kk, qk = gram(q, q, qq), gram(k, k, kk), gram(q, k, qk)
    if NORMALIZE:
        return gl.rsqrt(diagonal(qq) + EPSILON), gl.rsqrt(diagonal(kk) + EPSILON), diagonal(qk)
    else:
        return filled(1.0, CHUNK, 1), filled(1.0, CHUNK, 1), diagonal(qk)


@gluon.jit
def decay_channels(raw: RawBlock, operands: Operands, q_factor: gl.tensor) -> Products:
    """Everything that needs the gates: writes q, k and decay, and leaves decayed keys in w."""
    _, i, j = indices(CHUNK)
    zero = filled(0.0, CHUNK, CHUNK)
    near, far = Products(zero, zero), Products(zero, zero)
    totals = filled(0.0, SLICE, 8)
    for first in gl.static_range(0, DIM, SLICE):
        gates = read(raw.gates.slice(first, SLICE, 1), right_layout(gl.num_warps()))
        q = read(raw.q.slice(first, SLICE, 1), accumulator_layout(gl.num_warps()))
        k = read(raw.k.slice(first, SLICE, 1), accumulator_layout(gl.num_warps()))
        near = add_within_halves(near, q, k, gates)
        far = add_across_halves(far, q, k, gates)
        totals = add_totals(totals, gates, first // SLICE)

        since_start = gl.exp2(log_decay(j <= i, gates, 0.0))
        until_end = gl.exp2(log_decay(j > i, gates, 0.0))
        write(operands.q.slice(first, SLICE, 1), scaled(q, since_start * q_factor))
        write(operands.w.slice(first, SLICE, 1), scaled(k, since_start))
        write(operands.k.slice(first, SLICE, 1), scaled(k, until_end))

    totals, _ = totals.reshape(gl.num_warps(), SLICE, DIM // SLICE, 2).split()
    operands.decay.store(gl.exp2(totals).permute(0, 2, 1).reshape(operands.decay.shape))
    same_half = i // HALF == j // HALF
    return Products(gl.where(same_half, near.qk, far.qk), gl.where(same_half, near.kk, far.kk))


@gluon.jit
def log_decay(span: gl.tensor, gates: gl.tensor, OFFSET: gl.constexpr) -> gl.tensor:
    """log2 of the decay over the tokens that each row of `span` selects, plus an offset.

    No prefix sum is subtracted from another, so a small gate after a huge one keeps its digits.
    """
    return dot(unlift(span), gates, filled(OFFSET, CHUNK, SLICE))


@gluon.jit
def unlift(selected: gl.tensor) -> gl.tensor:
    return gl.where(selected, 1 / LIFT, 0.0).to(gl.float16)


@gluon.jit
def add_within_halves(products: Products, q: gl.tensor, k: gl.tensor, gates: gl.tensor) -> Products:
    """Right for pairs in one half of the chunk. They meet at its first token, which no later one affects."""
    _, i, j = indices(CHUNK)
    exponent = log_decay((j <= i) & (j > i // HALF * HALF), gates, CENTRE)
    forward, earlier = gl.exp2(exponent), scaled(k, gl.exp2(exponent * -1.0))
    return Products(
        gram(scaled(q, forward), earlier, products.qk), gram(scaled(k, forward), earlier, products.kk)
    )


@gluon.jit
def add_across_halves(products: Products, q: gl.tensor, k: gl.tensor, gates: gl.tensor) -> Products:
    """Right for pairs in different halves. They meet at the border, so neither exponent is positive."""
    _, i, j = indices(CHUNK)
    to_border = gl.exp2(log_decay((i // HALF == j // HALF) & ((i >= HALF) == (j <= i)), gates, 0.0))
    keys = scaled(k, to_border)
    return Products(gram(scaled(q, to_border), keys, products.qk), gram(keys, keys, products.kk))


@gluon.jit
def add_totals(totals: gl.tensor, gates: gl.tensor, SLICE_INDEX: gl.constexpr) -> gl.tensor:
    """Sums each channel's gates into one pair of columns, so that all slices share an accumulator."""
    _, token, column = indices(8)
    chosen, _ = gl.broadcast(column // 2 == SLICE_INDEX, token)
    return dot(gates.permute(0, 2, 1), unlift(chosen), totals)


@gluon.jit
def invert(lower: gl.tensor) -> gl.tensor:
    """`(I - lower)^-1` for a strictly lower triangle, by doubling the inverted diagonal blocks.

    Every intermediate is itself a bounded inverse. The powers in a Neumann series are not.
    """
    _, i, j = indices(CHUNK)
    inverse = gl.where(i == j, 1.0, gl.where(i // 2 == j // 2, lower, 0.0))
    for level in gl.static_range(1, 4):
        corner = gl.where((i ^ j) >> level == 1, lower, 0.0).to(gl.float16)
        blocks = inverse.to(gl.float16)
        inverse = dot(dot(blocks, corner, filled(0.0, CHUNK, CHUNK)).to(gl.float16), blocks, inverse)
    return inverse


@gluon.jit
def apply_solve(solve: gl.tensor, keys: gl.shared_memory_descriptor, SPLIT: gl.constexpr) -> None:
    """`keys = solve @ keys`

    This product feeds the state back into itself. With a repeated key and beta near 2 its terms
    cancel, and solve in a single bf16 part leaves enough error to make the recurrence diverge.
    """
    for first in gl.static_range(0, DIM, SLICE):
        tile = keys.slice(first, SLICE, 1)
        x, product = read(tile, right_layout(gl.num_warps())), filled(0.0, CHUNK, SLICE)
        if SPLIT:
            product = dot(rounding_error(solve), x, product)
        write(tile, dot(solve.to(gl.bfloat16), x, product))


@gluon.jit
def rounding_error(x: gl.tensor) -> gl.tensor:
    return (x - x.to(gl.bfloat16).to(gl.float32)).to(gl.bfloat16)
