"""Where scratch holds a chunk's operands. `tilewright.kda.prefill.hopper.operands` gives their equations."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.prefill.portable import plan

STEP = tl.constexpr(plan.CHUNK)
"""The tokens in one step of the scan. The tuned preparation, whose chunks hold two, writes these too."""


class PrefillTiles(NamedTuple):
    K: tl.constexpr
    V: tl.constexpr
    PADDED_V: tl.constexpr
    KEY_TILE: tl.constexpr
    KEY_SLICE: tl.constexpr
    VALUE_TILE: tl.constexpr
    PRECISION: tl.constexpr
    SPLIT_SOLVE: tl.constexpr
    UNROLLED_LEVELS: tl.constexpr = tl.constexpr(1)


class OperandPointers(NamedTuple):
    """Pointers. Those to q, k, w and decay are to channel 0: add a row of channels."""

    q: tl.tensor
    k: tl.tensor
    w: tl.tensor
    solve: tl.tensor
    solve_rest: tl.tensor
    qk: tl.tensor
    decay: tl.tensor


@triton.jit
def starts_of(scratch: tl.tensor, index: tl.tensor, KEY_TILE: tl.constexpr) -> OperandPointers:
    """The first element of each operand of the `index`-th chunk."""
    WIDE: tl.constexpr = STEP * KEY_TILE
    SQUARE: tl.constexpr = STEP * STEP
    DECAY: tl.constexpr = KEY_TILE * 32 // scratch.dtype.element_ty.primitive_bitwidth
    SIZE: tl.constexpr = 3 * WIDE + 3 * SQUARE + DECAY
    wide = scratch + index * SIZE
    square = wide + 3 * WIDE
    decay = (scratch + (SIZE - DECAY)).to(tl.pointer_type(tl.float32)) + index * (SIZE * KEY_TILE // DECAY)
    return OperandPointers(
        wide, wide + WIDE, wide + 2 * WIDE, square, square + SQUARE, square + 2 * SQUARE, decay
    )


@triton.jit
def operands_at(scratch: tl.tensor, index: tl.tensor, KEY_TILE: tl.constexpr) -> OperandPointers:
    x, token = starts_of(scratch, index, KEY_TILE), tl.arange(0, STEP)
    row, cell = token[:, None] * KEY_TILE, token[:, None] * STEP + token[None, :]
    return OperandPointers(
        x.q + row, x.k + row, x.w + row, x.solve + cell, x.solve_rest + cell, x.qk + cell, x.decay
    )
