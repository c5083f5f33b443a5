"""Moves each warp's slice into `mma.sync`'s layouts, and out of them to global memory.

A thread's share of an operand is scattered along a row, where a wide access needs neighbours. But a sum over
channels does not depend on their order. So each thread accesses adjacent channels, and takes them to be the
ones that it should hold.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.intra_chunk import plan
from tilewright.primitives.warp_matrices import HALF, MATRIX, RIGHT, TILE, WARPS, halves, indices, renamed

DIM, CHUNK, SLICE = gl.constexpr(plan.DIM), gl.constexpr(plan.CHUNK), gl.constexpr(plan.DIM // WARPS.value)
TOKEN_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [1, 4], [1, 0]))
SLICES = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 8, 4], [4, 1, 1], [2, 1, 0]))
"""The same, with the warps as an axis."""
GATE_LANES, GATE_WARPS = [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]], [[0, 32], [0, 64]]
RAW_GATES, GATES = (
    gl.constexpr(gl.DistributedLinearLayout(registers, GATE_LANES, GATE_WARPS, [], [16, 128]))
    for registers in ([[0, 1], [0, 2], [1, 0], [8, 0]], [[1, 0], [0, 1], [0, 2], [8, 0]])
)
"""Gates are summed over tokens, so a thread holds pairs of those. They share a register once activated."""


class OperandTargets(NamedTuple):
    """Where each operand goes: a pointer to its start in scratch, or a tile of shared memory."""

    q: gl.tensor
    k: gl.tensor
    w: gl.tensor
    qk: gl.tensor
    solve: gl.tensor
    solve_rest: gl.tensor
    """What rounding took from `solve`."""
    decay: gl.tensor
    halfway_k: gl.tensor
    halfway_decay: gl.tensor
    """The keys and the decay of the first tile, as if the chunk ended there."""


class Form(NamedTuple):
    """How a chunk is prepared, and what its scan wants of the operands."""

    SOLVE_PARTS: gl.constexpr
    ONE_ANCHOR: gl.constexpr
    """Whether the gate's bound lets one anchor serve a whole tile."""
    HALFWAY: gl.constexpr
    """Whether the halfway operands are ever wanted."""
    APART: gl.constexpr
    """The bf16s between the two tiles' operands, if each tile is a step of its own, in plain rows.

    It is 0 if both tiles are one step, in wgmma's layout.
    """


@gluon.jit
def by_slices(x: gl.tensor) -> gl.tensor:
    return x.reshape(TILE, WARPS, SLICE).permute(1, 0, 2)


@gluon.jit
def shuffled(x: gl.tensor) -> gl.tensor:
    """Reorders channels from their order in memory to that in a matrix, or back."""
    return x.reshape(WARPS, x.shape[1], 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)


@gluon.jit
def read_tile(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return renamed(shuffled(by_slices(tile.load(TOKEN_ROWS))), MATRIX)


@gluon.jit
def as_summands(gates: gl.tensor) -> gl.tensor:
    """Turns a tile in the layout `GATES` into a right operand.

    Their channels get a third order, which `from_sums` undoes.
    """
    return renamed(
        by_slices(gates).reshape(WARPS, TILE, 8, 4).permute(0, 1, 3, 2).reshape(WARPS, TILE, SLICE), RIGHT
    )


@gluon.jit
def from_sums(sums: gl.tensor) -> gl.tensor:
    return renamed(
        sums.reshape(WARPS, TILE, 2, 2, 4, 2).permute(0, 1, 5, 2, 4, 3).reshape(sums.shape), MATRIX
    )


@gluon.jit
def place(row: gl.tensor, column: gl.tensor, WIDTH: gl.constexpr, APART: gl.constexpr) -> gl.tensor:
    """An element's offset in its operand. wgmma's layout has swizzled slices, so stores fill whole lines."""
    if APART == 0:
        return (
            column // SLICE * (CHUNK * SLICE)
            + row * SLICE
            + (column // 8 % 4 ^ row // 2 % 4) * 8
            + column % 8
        )
    else:
        return row // TILE * APART + row % TILE * WIDTH + column % WIDTH


@gluon.constexpr_function
def is_shared(target: object) -> bool:
    return isinstance(target, gl.shared_memory_descriptor)


@gluon.jit
def store_tile(target: gl.tensor, x: gl.tensor, FIRST_ROW: gl.constexpr, APART: gl.constexpr) -> None:
    x = renamed(shuffled(x), SLICES)
    if is_shared(target):
        target.slice(FIRST_ROW, x.shape[1]).store(x.permute(1, 0, 2).reshape(x.shape[1], DIM))
    else:
        warp, row, column = indices(x)
        gl.store(target + place(FIRST_ROW + row, warp * SLICE + column, DIM, APART), x)


@gluon.jit
def store_first_row(target: gl.tensor, x: gl.tensor) -> None:
    """Stores one row of a tile whose rows are all the same."""
    upper, _ = halves(shuffled(x))
    x = renamed(upper, SLICES)
    warp, row, column = indices(x)
    if is_shared(target):  # which takes no mask, so the eight threads with the same channels store one each
        own = gl.reduce(
            gl.where(column % 8 == row, x.to(gl.int32, bitcast=True), 0).reshape(WARPS, HALF, 4, 8), 3, either
        )
        target.store(own.to(x.dtype, bitcast=True).permute(0, 2, 1).reshape(DIM))
    else:
        gl.store(target + (row * DIM + warp * SLICE + column), x, mask=row == 0)


@gluon.jit
def either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def store_square(target: gl.tensor, x: gl.tensor, APART: gl.constexpr) -> None:
    """Stores a matrix of tokens by tokens."""
    if is_shared(target):
        target.store(x)
    else:
        row = gl.arange(0, CHUNK, gl.SliceLayout(1, x.type.layout))[:, None]
        column = gl.arange(0, CHUNK, gl.SliceLayout(0, x.type.layout))[None, :]
        gl.store(
            target + place(row, column, TILE, APART), x, mask=(row // TILE == column // TILE) | (APART == 0)
        )
