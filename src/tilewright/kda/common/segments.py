"""Finds a program's share of a workspace pass on the device. `workspace.py` explains those passes."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.primitives.varlen import (
    Segment,
    Sequences,
    Span,
    chunk_at,
    clear_padding,
    sequence_at,
    whole_sequence,
)


class WorkspacePass(NamedTuple):
    first: tl.int64
    end: tl.int64
    parity: tl.int64
    """Which of the two carried states this pass writes; it reads the other."""


@triton.jit
def segment_at(sequences: Sequences, pass_: WorkspacePass, index: tl.tensor, BLOCK: tl.constexpr) -> Segment:
    """The segment of the `index`-th sequence that the pass may hold."""
    return segment_of(sequences, pass_, sequence_at(sequences, pass_.first, BLOCK) + index, BLOCK)


@triton.jit
def segment_of(sequences: Sequences, pass_: WorkspacePass, n: tl.tensor, BLOCK: tl.constexpr) -> Segment:
    """The part of sequence `n` that lies in the pass."""
    whole = whole_sequence(sequences, tl.minimum(n, sequences.total - 1), BLOCK)
    chunk_index = tl.maximum(whole.span.chunk_index, pass_.first)
    done = (chunk_index - whole.span.chunk_index) * BLOCK
    start = whole.span.start + done
    end = tl.minimum(whole.span.end, start + (pass_.end - chunk_index) * BLOCK)
    # An empty sequence is present where it opens, to pass its state through.
    present = (
        whole.present & (n < sequences.total) & (chunk_index < pass_.end) & ((done == 0) | (start < end))
    )
    span = Span(whole.span.batch, start, end, chunk_index - pass_.first)
    return Segment(n, whole.slot, whole.length, span, done, present)


@triton.jit
def claim_block(
    sequences: Sequences,
    out: tl.tensor,
    pitch: tl.tensor,
    chunk_index: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
) -> Span:
    """The rows that `chunk_index` stands for; none, as `end <= start`, if it is spare or they are padding.

    It also zeroes this chunk's share of the output that no scan will write. The arguments are those of
    `clear_padding`.
    """
    BLOCK: tl.constexpr = row.shape[0]
    span, present = chunk_at(sequences, chunk_index, BLOCK)
    start, end = span.start, span.end
    clear_padding(sequences, out, pitch, chunk_index, row, channel, WIDTH)
    if not present:
        first = out + (span.batch * sequences.tokens + start) * pitch
        tl.store(first + row * pitch + channel, 0.0, mask=(start + row < end) & (channel < WIDTH))
    return Span(span.batch, start, tl.where(present, end, start), chunk_index)
