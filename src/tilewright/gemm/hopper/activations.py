"""Puts the activations in the order along K that the product takes them in.

A thread of the product reads a run of adjacent codes from each weight row, which is not the order that
wgmma gives its registers. But a sum does not care about order. So the weights stay in their standard
layout, and the activations, which are usually far smaller, are permuted to match: a few rows in shared
memory, by every CTA for itself, and more rows once, by a kernel of their own.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gemm.common.operands import OperandArguments, load_tile
from tilewright.primitives.gluon import powers_of_two
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def linear_activations(
    x: OperandArguments,
    out: tl.tensor,
    k_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Copies x, permuted, converted and aligned, with one program for each `BLOCK_M` rows of a K tile.

    `out` is [M, k_tiles * BLOCK_K], with zeros past K. `FORMAT` is the weight's.
    """
    k_tile = tl.program_id(0) % k_tiles.to(tl.int32)
    row = tl.program_id(0) // k_tiles.to(tl.int32) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pdl_launch_dependents(True)
    pdl_wait(True)
    tile = load_tile(x, row, k_tile, BLOCK_K).to(out.dtype.element_ty)
    if FORMAT != "plain":
        tile = permute(tile, SLICE, FORMAT)
    tl.store(out + (row * k_tiles + k_tile) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :], tile, row < x.rows)


@gluon.jit
def permute_in_place(x: gl.shared_memory_descriptor, SLICE: gl.constexpr, FORMAT: gl.constexpr) -> None:
    """Eight rows at a time, which take 32 registers of each thread in two warps."""
    BLOCK_M: gl.constexpr = x.shape[0]
    BLOCK_K: gl.constexpr = x.shape[1]
    for first in gl.static_range(0, BLOCK_M, 8):
        rows = x.slice(first, 8, 0)
        rows.store(permute(rows.load(permuting_layout(BLOCK_K, SLICE)), SLICE, FORMAT))


@gluon.constexpr_function
def permuting_layout(block_k: int, slice: int) -> gl.DistributedLinearLayout:
    """A layout in which each thread holds whole vectors, both before the permutation and after it."""
    own = [[0, n] for n in (1, 2, 4, slice // 4, slice // 2)]
    threads = [[n, 0] for n in (1, 2, 4)]
    threads += [[0, n] for n in powers_of_two(8, slice // 4) + powers_of_two(slice, block_k)]
    return gl.DistributedLinearLayout(own, threads[:5], threads[5:], [], [8, block_k])


@triton.jit
def permute(tile: tl.tensor, SLICE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Reorders each slice from (thread, word, half, pair) to (word, pair, thread, half).

    See `weights.upcast`.
    """
    PAIRS: tl.constexpr = 2 if FORMAT == "int8" else 4
    slices = tile.reshape(tile.numel // SLICE, 4, SLICE // 8 // PAIRS, 2, PAIRS)
    return slices.permute(0, 2, 4, 1, 3).reshape(tile.shape)


@triton.jit
def permuted_index(k: tl.tensor, SLICE: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Where `permute` puts element `k`."""
    PAIRS: tl.constexpr = 2 if FORMAT == "int8" else 4
    thread, word, half, pair = (
        k % SLICE // (SLICE // 4),
        k % (SLICE // 4) // (2 * PAIRS),
        k // PAIRS % 2,
        k % PAIRS,
    )
    return k // SLICE * SLICE + (word * PAIRS + pair) * 8 + thread * 2 + half
