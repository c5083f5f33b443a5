"""Zeroes the gradients of the rows that belong to no sequence."""

import triton
import triton.language as tl

from tilewright.kda.backward.portable.records import CHUNK
from tilewright.primitives.strided import Strided, element
from tilewright.primitives.varlen import Sequences
from tilewright.primitives.varlen import clear_padding as clear_output


@triton.jit
def clear_padding(
    x: Strided,
    sequences: Sequences,
    chunk_index: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Zeroes those of the `chunk_index`-th `CHUNK` rows of a gradient that belong to no sequence."""
    token, channel = tl.arange(0, CHUNK)[:, None], tl.arange(0, SLICE)[None, :]
    pitch = x.strides.row * x.strides.vector
    for first in tl.static_range(0, WIDTH, SLICE):
        clear_output(
            sequences, element(x, 0, 0, head, first), pitch, chunk_index, token, channel, WIDTH - first
        )
