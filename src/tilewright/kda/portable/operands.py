"""Where scratch holds a chunk's operands. `tilewright.kda.hopper.operands` gives their equations."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.portable import plan

CHUNK = tl.constexpr(plan.CHUNK)


class Tiles(NamedTuple):
    K: tl.constexpr
    V: tl.constexpr
    PADDED_V: tl.constexpr
    KEY_TILE: tl.constexpr
    KEY_SLICE: tl.constexpr
    VALUE_TILE: tl.constexpr
    PRECISION: tl.constexpr
    SPLIT_SOLVE: tl.constexpr


class Operands(NamedTuple):
    """Pointers. Those to q, k, w and decay are to channel 0: add a row of channels."""

    q: tl.tensor
    k: tl.tensor
    w: tl.tensor
    solve: tl.tensor
    solve_rest: tl.tensor
    qk: tl.tensor
    decay: tl.tensor


@triton.jit
def operands_at(scratch: tl.tensor, index: tl.tensor, KEY_TILE: tl.constexpr) -> Operands:
    WIDE: tl.constexpr = CHUNK * KEY_TILE
    SQUARE: tl.constexpr = CHUNK * CHUNK
    DECAY: tl.constexpr = KEY_TILE * 32 // scratch.dtype.element_ty.primitive_bitwidth
    base = scratch + index * (3 * WIDE + 3 * SQUARE + DECAY)
    token = tl.arange(0, CHUNK)
    wide = base + token[:, None] * KEY_TILE
    square = base + 3 * WIDE + (token[:, None] * CHUNK + token[None, :])
    decay = (base + 3 * WIDE + 3 * SQUARE).to(tl.pointer_type(tl.float32))
    return Operands(wide, wide + WIDE, wide + 2 * WIDE, square, square + SQUARE, square + 2 * SQUARE, decay)
