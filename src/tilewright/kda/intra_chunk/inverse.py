"""Inverts a chunk's triangular system, tile by tile. Each warp that calls this gets the whole inverse."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.primitives.warp_matrices import (
    TILE,
    as_right,
    dot,
    filled,
    indices,
    masked,
    matrix_layout,
    operand_layout,
    read_shared,
)


@gluon.jit
def invert_chunk(
    first: gl.tuple, corner: gl.tuple, second: gl.tuple
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """`(I - lower)^-1`, as the same three quadrants that the strictly lower triangle is given in.

    Each is given in parts: one or two float16 tiles, whose sum it is. The inverted diagonal blocks double in
    size, so every intermediate is itself a bounded inverse. The powers in a Neumann series are not.
    """
    upper, lower, zero = invert_pairs(first), invert_pairs(second), filled(0.0, TILE, TILE)
    # The tiles' chains of products are written side by side, or ptxas runs one after the other.
    for level in gl.static_range(1, 4):
        joined_upper, joined_lower = times_corners(upper, first, level), times_corners(lower, second, level)
        upper, lower = times_inverse(joined_upper, upper, upper), times_inverse(joined_lower, lower, lower)
    return upper, times_inverse(times_corners(lower, corner, 0), upper, zero), lower


@gluon.jit
def invert_pairs(tile: gl.tuple) -> gl.tensor:
    """The inverses of a tile's diagonal blocks of two tokens."""
    lower = read_shared(tile[0], matrix_layout(gl.num_warps())).to(gl.float32)
    if len(tile) == 2:
        lower += read_shared(tile[1], matrix_layout(gl.num_warps())).to(gl.float32)
    _, i, j = indices(lower)
    return gl.where(i == j, 1.0, gl.where(i // 2 == j // 2, lower, 0.0))


@gluon.jit
def times_corners(a: gl.tensor, parts: gl.tuple, LEVEL: gl.constexpr) -> gl.tensor:
    """`a @ b`, in float16. b is the corners that join blocks of `2^LEVEL` tokens, or for 0 the whole tile."""
    ab = filled(0.0, TILE, TILE)
    for n in gl.static_range(len(parts)):
        b = read_shared(parts[n], operand_layout(1, gl.num_warps()))
        if LEVEL > 0:
            _, i, j = indices(b)
            b = masked(b, (i ^ j) >> LEVEL == 1)
        ab = dot(a.to(gl.float16), b, ab)
    return ab


@gluon.jit
def times_inverse(a: gl.tensor, inverse: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ inverse + acc`, in float16."""
    return dot(a.to(gl.float16), as_right(inverse.to(gl.float16)), acc)


@gluon.jit
def rounding_error(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return (x - x.to(dtype).to(gl.float32)).to(dtype)
