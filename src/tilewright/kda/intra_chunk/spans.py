"""Sums of a tile's gates over spans of tokens, as products of 0/1 matrices with the gates.

No prefix sum is subtracted from another, so a small gate after a huge one keeps its digits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.gates import LIFT
from tilewright.kda.intra_chunk.slices import SLICE, from_sums
from tilewright.primitives.warp_matrices import HALF, MATRIX, TILE, dot, filled, read_shared

SINCE_START, UNTIL_END, WHOLE_TILE, SINCE_ANCHOR, TO_LOWER_ANCHOR = (gl.constexpr(n) for n in range(5))
"""The spans of a token. Its anchor is the first token of its half. A span that runs backwards is negative."""
SQUARE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=32, element_bitwidth=16, rank=2))


@gluon.jit
def make_spans() -> gl.shared_memory_descriptor:
    """Builds the 0/1 matrices in shared memory, whence one instruction loads each.

    Constants would take four.
    """
    spans = gl.allocate_shared_memory(gl.float16, [5, TILE, TILE], SQUARE)
    layout: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [4, 1], [1, 0])
    i = gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    j = gl.arange(0, TILE, gl.SliceLayout(0, layout))[None, :]
    store_span(spans, SINCE_START, j <= i)
    store_span(spans, UNTIL_END, j > i)
    store_span(spans, WHOLE_TILE, (i >= 0) & (j >= 0))
    store_span(spans, SINCE_ANCHOR, (j <= i) & (j > i // HALF * HALF))
    store_span(spans, TO_LOWER_ANCHOR, (j > i).to(gl.int32) - (j > HALF).to(gl.int32))
    return spans


@gluon.jit
def store_span(spans: gl.shared_memory_descriptor, SPAN: gl.constexpr, weights: gl.tensor) -> None:
    spans.index(SPAN).store((weights.to(gl.float32) * (1 / LIFT)).to(gl.float16))


@gluon.jit
def log_decay(
    spans: gl.shared_memory_descriptor, SPAN: gl.constexpr, gates: gl.tensor, OFFSET: gl.constexpr = 0.0
) -> gl.tensor:
    """log2 of the decay over each token's span, plus an offset."""
    return from_sums(dot(read_shared(spans.index(SPAN), MATRIX), gates, filled(OFFSET, TILE, SLICE)))
