"""Tiles of [warps, 16, n], one matrix a warp, and their `mma.sync` products. No warp waits for another."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from tilewright.runtime.gluon import capability

MUL = gl.constexpr("mul.bf16x2 $0, $1, $2;")
FMA = gl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")
"""The same product, by adding -0. Below sm_90 there is no other."""


@gluon.constexpr_function
def accumulator_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def right_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, accumulator_layout(warps), 2)


@gluon.jit
def filled(value: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([gl.num_warps(), ROWS, COLUMNS], value, gl.float32, accumulator_layout(gl.num_warps()))


@gluon.jit
def indices(COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The warp, row and column of each element, as [warps, 1, 1], [warps, 16, 1] and [warps, 1, COLUMNS]."""
    layout: gl.constexpr = accumulator_layout(gl.num_warps())
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    return warp, row + 0 * warp, column + 0 * warp


@gluon.jit
def dot(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ b + acc`"""
    a = gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, 2))
    return mma_v2(a, gl.convert_layout(b, gl.DotOperandLayout(1, acc.type.layout, 2)), acc)


@gluon.jit
def gram(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """`a @ b.T + acc`"""
    return dot(a, b.permute(0, 2, 1), acc)


@gluon.jit
def diagonal(square: gl.tensor) -> gl.tensor:
    """As a column."""
    _, i, j = indices(16)
    return gl.sum(gl.where(i == j, square, 0.0), 2)[:, :, None]


@gluon.jit
def as_row(column: gl.tensor) -> gl.tensor:
    _, i, j = indices(16)
    return gl.sum(gl.where(i == j, column, 0.0), 1)[:, None, :]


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
def read(tile: gl.shared_memory_descriptor, layout: gl.constexpr) -> gl.tensor:
    """Loads [warps * 16, n] from shared memory as [warps, 16, n]."""
    shape: gl.constexpr = [tile.shape[0] // 16, 16, tile.shape[1]]
    flat = gl.zeros(shape, tile.dtype, layout).reshape(tile.shape)
    return gl.convert_layout(tile.load(flat.type.layout).reshape(shape), layout, assert_trivial=True)


@gluon.jit
def write(tile: gl.shared_memory_descriptor, value: gl.tensor) -> None:
    tile.store(value.to(tile.dtype).reshape(tile.shape))
