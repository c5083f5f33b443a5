"""The kernel that readies activations for the product: in its dtype, aligned, and in its order along K.

A thread of the product reads a run of adjacent codes from each weight row, which is not the order that
wgmma gives its registers. But a sum does not care about order. So the weights stay in their standard
layout, and the activations, which are usually far smaller, are permuted to match.
"""

import triton
import triton.language as tl

from tilewright.gemm.stages.factors import Source, load_tile
from tilewright.runtime.overlap import await_previous


@triton.jit
def linear_activations(
    x: Source,
    out: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICE: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """`out` is [M, steps * DEPTH], with zeros past K. `weights.upcast` explains the order."""
    step = tl.program_id(0) % steps.to(tl.int32)
    row = tl.program_id(0) // steps.to(tl.int32) * ROWS + tl.arange(0, ROWS)[:, None]
    await_previous(True)
    tile = load_tile(x, row, step, DEPTH).to(out.dtype.element_ty)
    if PAIRS > 0:
        # From (thread, word, half, pair) to (word, pair, thread, half).
        tile = tile.reshape(ROWS * DEPTH // SLICE, 4, SLICE // 8 // PAIRS, 2, PAIRS).permute(0, 2, 4, 1, 3)
    target = out + (row * steps + step) * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(target, tile.reshape(ROWS, DEPTH), row < x.rows)
