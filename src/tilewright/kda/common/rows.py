"""Reads and writes the rows of one chunk, in the portable kernels."""

import triton
import triton.language as tl

from tilewright.primitives.strided import Strided, tile_of
from tilewright.primitives.varlen import Span


@triton.jit
def is_live(chunk: Span, token: tl.tensor) -> tl.tensor:
    return token < (chunk.end - chunk.start).to(tl.int32)


@triton.jit
def load_rows(
    x: Strided, chunk: Span, head: tl.tensor, token: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """What lies past the sequence's end is not read, and becomes 0."""
    exists = is_live(chunk, token) & (channel < WIDTH)
    return tl.load(tile_of(x, chunk.batch, chunk.start, head, token, channel), exists, 0.0)


@triton.jit
def store_rows(
    x: Strided,
    chunk: Span,
    head: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    rows: tl.tensor,
) -> None:
    exists = is_live(chunk, token) & (channel < WIDTH)
    tl.store(tile_of(x, chunk.batch, chunk.start, head, token, channel), rows, exists)
