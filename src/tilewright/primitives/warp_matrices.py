"""Tensors of [warps, rows, columns], one matrix a warp, and their `mma.sync` products.

All are in the accumulator's layout. Cutting and joining them at multiples of 8 only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from tilewright.primitives.gluon import capability

WARPS, TILE, HALF = gl.constexpr(4), gl.constexpr(16), gl.constexpr(8)


@gluon.constexpr_function
def matrix_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def operand_layout(side: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(side, matrix_layout(warps), 2)


MATRIX, RIGHT = gl.constexpr(matrix_layout(WARPS.value)), gl.constexpr(operand_layout(1, WARPS.value))
"""The layouts in a warpgroup. The functions here serve any number of warps."""

MUL = gl.constexpr("mul.bf16x2 $0, $1, $2;")
FMA = gl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")
"""The same product, by adding -0. Below sm_90 there is no other."""
TRANSPOSE = gl.constexpr("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;")


@gluon.jit
def filled(value: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([gl.num_warps(), ROWS, COLUMNS], value, gl.float32, matrix_layout(gl.num_warps()))


@gluon.jit
def indices(x: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The warp, row and column of each element, ready to broadcast."""
    layout: gl.constexpr = x.type.layout
    warp = gl.arange(0, x.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    row = gl.arange(0, x.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    column = gl.arange(0, x.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    return warp, row, column


@gluon.jit
def dot(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ b + acc`, for a `b` that is a right operand already."""
    return mma_v2(renamed(a, operand_layout(0, a.shape[0])), renamed(b, operand_layout(1, b.shape[0])), acc)


@gluon.jit
def gram(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ b.T + acc`"""
    return dot(a, b.permute(0, 2, 1), acc)


@gluon.jit
def as_right(x: gl.tensor) -> gl.tensor:
    """A right operand holds each 8 x 8 block transposed."""
    moved = gl.inline_asm_elementwise(TRANSPOSE, "=r,r", [x], x.dtype, True, 2)
    blocks = moved.reshape(x.shape[0], x.shape[1] // 8, 8, x.shape[2] // 8, 8)
    return renamed(blocks.permute(0, 1, 4, 3, 2).reshape(x.shape), operand_layout(1, x.shape[0]))


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The upper rows and the lower rows. Those of a tile are fit only for `stacked`, and as `gram`'s `b`."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2, x.shape[2]).permute(0, 2, 3, 1).split()


@gluon.jit
def sides(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left columns and the right columns."""
    return x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()


@gluon.jit
def stacked(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    both = gl.join(upper, gl.convert_layout(lower, upper.type.layout, assert_trivial=True)).permute(
        0, 3, 1, 2
    )
    return renamed(
        both.reshape(upper.shape[0], 2 * upper.shape[1], upper.shape[2]), matrix_layout(upper.shape[0])
    )


@gluon.jit
def beside(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    both = gl.join(left, right).permute(0, 1, 3, 2)
    return renamed(
        both.reshape(left.shape[0], left.shape[1], 2 * left.shape[2]), matrix_layout(left.shape[0])
    )


@gluon.jit
def renamed(x: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Does not compile if anything would move between threads."""
    return gl.convert_layout(x, layout, assert_trivial=True)


@gluon.jit
def read_shared(tile: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tensor:
    """Gives every warp the same matrix."""
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    return tile.load(gl.SliceLayout(0, layout))[None, :, :].broadcast_to(gl.num_warps(), ROWS, COLUMNS)


@gluon.jit
def read_column(vector: gl.shared_memory_descriptor) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, gl.SliceLayout(2, matrix_layout(gl.num_warps()))))[None, :, None]


@gluon.jit
def read_row(vector: gl.shared_memory_descriptor) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, gl.SliceLayout(1, matrix_layout(gl.num_warps()))))[None, None, :]


@gluon.jit
def scaled(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """`x * factor` in bf16, for a float32 factor."""
    if x.dtype == gl.bfloat16:
        # Two products an instruction, and a factor that is used twice is converted once.
        pairs = [x, factor.to(gl.bfloat16)]
        MULTIPLY: gl.constexpr = MUL if capability() >= 90 else FMA
        return gl.inline_asm_elementwise(MULTIPLY, "=r,r,r", pairs, gl.bfloat16, True, 2)
    else:
        return (x.to(gl.float32) * factor).to(gl.bfloat16)


@gluon.jit
def scaled_sum(x: gl.tensor, factor: gl.tensor, addend: gl.tensor) -> gl.tensor:
    """`scaled(x, factor) + addend`, for bf16, two at a time."""
    operands = [x, factor.to(gl.bfloat16), addend]
    return gl.inline_asm_elementwise(
        "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, gl.bfloat16, True, 2
    )


@gluon.jit
def masked(x: gl.tensor, keep: gl.tensor) -> gl.tensor:
    """`where(keep, x, 0)` for 16-bit elements, without taking their registers apart."""
    mask = gl.where(keep, -1, 0).to(gl.int16)
    return gl.inline_asm_elementwise("and.b32 $0, $1, $2;", "=r,r,r", [x, mask], x.dtype, True, 2)
