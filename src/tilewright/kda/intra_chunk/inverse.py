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

    Each is given in parts: one or two float16 tiles, whose sum it is.
    """
    first_inverse, second_inverse = invert_tile(first), invert_tile(second)
    zero = filled(0.0, TILE, TILE)
    return first_inverse, sandwich(second_inverse, corner, 0, first_inverse, zero), second_inverse


@gluon.jit
def invert_tile(tile: gl.tuple) -> gl.tensor:
    """`(I - tile)^-1` for a strictly lower triangle, by doubling the inverted diagonal blocks.

    Every intermediate is itself a bounded inverse. The powers in a Neumann series are not.
    """
    lower = read_shared(tile[0], matrix_layout(gl.num_warps())).to(gl.float32)
    if len(tile) == 2:
        lower += read_shared(tile[1], matrix_layout(gl.num_warps())).to(gl.float32)
    _, i, j = indices(lower)
    inverse = gl.where(i == j, 1.0, gl.where(i // 2 == j // 2, lower, 0.0))
    for level in gl.static_range(1, 4):
        inverse = sandwich(inverse, tile, level, inverse, inverse)
    return inverse


@gluon.jit
def sandwich(a: gl.tensor, parts: gl.tuple, LEVEL: gl.constexpr, c: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ b @ c + acc`, in float16. b is the corners that join blocks of `2^LEVEL` tokens, or for 0 all."""
    ab = filled(0.0, TILE, TILE)
    for n in gl.static_range(len(parts)):
        b = read_shared(parts[n], operand_layout(1, gl.num_warps()))
        if LEVEL > 0:
            _, i, j = indices(b)
            b = masked(b, (i ^ j) >> LEVEL == 1)
        ab = dot(a.to(gl.float16), b, ab)
    return dot(ab.to(gl.float16), as_right(c.to(gl.float16)), acc)


@gluon.jit
def rounding_error(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return (x - x.to(dtype).to(gl.float32)).to(dtype)
