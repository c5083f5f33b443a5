"""Scratch holds one record for each chunk of each head. The package's docstring names its parts."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.backward.portable import plan

CHUNK = tl.constexpr(plan.CHUNK)


class BackwardTiles(NamedTuple):
    K: tl.constexpr
    V: tl.constexpr
    KEY_TILE: tl.constexpr
    KEY_SLICE: tl.constexpr
    KEY_PART: tl.constexpr
    PADDED_V: tl.constexpr
    VALUE_TILE: tl.constexpr
    VALUE_SLICE: tl.constexpr
    RECORD_BYTES: tl.constexpr
    PRECISION: tl.constexpr
    SPLIT_SOLVE: tl.constexpr
    SCAN_STAGES: tl.constexpr
    PDL: tl.constexpr
    UNROLLED_LEVELS: tl.constexpr = tl.constexpr(5)


class Record(NamedTuple):
    """Pointers to row-major matrices, and then to float32 vectors."""

    q: tl.tensor
    """[CHUNK, KEY_TILE], as are `k` and `w`."""
    k: tl.tensor
    w: tl.tensor
    qk: tl.tensor
    """[CHUNK, CHUNK], as are the next four."""
    solve: tl.tensor
    solve_rest: tl.tensor
    d_qk: tl.tensor
    """The gradients of the pairs' products before any factor, as is `d_kk`. Symmetric, so that either token
    of a pair finds it in its own column."""
    d_kk: tl.tensor
    r: tl.tensor
    """[CHUNK, PADDED_V], as is `du`."""
    du: tl.tensor
    state: tl.tensor
    """[PADDED_V, KEY_TILE]: the state that enters the chunk."""
    d_state: tl.tensor
    """The gradient of the state that leaves it."""
    decay: tl.tensor
    beta: tl.tensor
    q_factor: tl.tensor
    """What turns the caller's q into the recurrence's: the scale and the norm."""
    k_factor: tl.tensor
    d_own: tl.tensor
    """The diagonal of `d_qk`, unrounded."""


@triton.jit
def record_at(scratch: tl.tensor, index: tl.tensor, tiles: BackwardTiles) -> Record:
    KEYS: tl.constexpr = CHUNK * tiles.KEY_TILE
    PAIRS: tl.constexpr = CHUNK * CHUNK
    VALUES: tl.constexpr = CHUNK * tiles.PADDED_V
    STATE: tl.constexpr = tiles.PADDED_V * tiles.KEY_TILE
    keys = scratch + index.to(tl.int64) * (
        tiles.RECORD_BYTES * 8 // scratch.dtype.element_ty.primitive_bitwidth
    )
    pairs = keys + 3 * KEYS
    values = pairs + 5 * PAIRS
    states = values + 2 * VALUES
    decay = (states + 2 * STATE).to(tl.pointer_type(tl.float32))
    tokens = decay + tiles.KEY_TILE
    return Record(
        keys, keys + KEYS, keys + 2 * KEYS,
        pairs, pairs + PAIRS, pairs + 2 * PAIRS, pairs + 3 * PAIRS, pairs + 4 * PAIRS,
        values, values + VALUES,
        states, states + STATE,
        decay,
        tokens, tokens + CHUNK, tokens + 2 * CHUNK, tokens + 3 * CHUNK,
    )  # fmt: skip
