"""A chunk's place in the batch, and the rows that belong to no chunk."""

import triton
import triton.language as tl

from tilewright.kda.backward.portable.records import CHUNK, Heads
from tilewright.primitives.strided import Strided, element
from tilewright.primitives.varlen import Sequences, Span, sequence_at, span_of
from tilewright.primitives.varlen import clear_padding as clear_output


@triton.jit
def own_chunk(sequences: Sequences, heads: Heads) -> tuple[Span, tl.tensor]:
    """This program's rows and value head. A spare chunk index has no rows, as `end <= start`."""
    chunk_index = (tl.program_id(0) // heads.size.to(tl.int32)).to(tl.int64)
    head = heads.first + tl.program_id(0) % heads.size.to(tl.int32)
    span = span_of(sequences, sequence_at(sequences, chunk_index, CHUNK), CHUNK)
    start = span.start + (chunk_index - span.chunk_index) * CHUNK
    end = tl.where(chunk_index >= span.chunk_index, tl.minimum(start + CHUNK, span.end), start)
    return Span(span.batch, start, end, chunk_index), head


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
