"""Finds a program's share of a batch of sequences of any lengths, on the device.

Each sequence is cut into chunks of `BLOCK` tokens, and each chunk has a *chunk index*. Sequence `n` of a
packed batch starts at index `cu_seqlens[n] // BLOCK + n`. That leaves room for every ragged tail, gives even
an empty sequence an index, and needs no prefix sum. Some indices are spare.

Boundaries are clamped as they are read, and a sequence whose slot lies outside the pool is padding, so no
contents of `cu_seqlens` or `state_indices` can cause a stray access.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Sequences(NamedTuple):
    cu_seqlens: tl.tensor | None
    total: tl.int64
    tokens: tl.int64
    """The length of the token axis."""
    state_indices: tl.tensor | None
    pool_size: tl.int64


class Span(NamedTuple):
    """Rows `start` to `end` of one batch entry, whose first chunk has `chunk_index`."""

    batch: tl.tensor
    start: tl.tensor
    end: tl.tensor
    chunk_index: tl.tensor


class Segment(NamedTuple):
    """A whole sequence, or the part of it that one workspace pass or one worker takes."""

    sequence: tl.tensor
    slot: tl.tensor
    """The sequence's slot in the pool, or else its entry in the initial and the final states."""
    length: tl.tensor
    """The length of the whole sequence."""
    span: Span
    """The segment's rows. Their chunk index counts from the first of the pass or of the worker."""
    done: tl.tensor
    """The tokens of the sequence that come before the segment."""
    present: tl.tensor
    """False if there is no such part, or the sequence is padding."""


@triton.jit
def boundary(sequences: Sequences, n: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(sequences.cu_seqlens + n).to(tl.int64), 0), sequences.tokens)


@triton.jit
def span_of(sequences: Sequences, n: tl.tensor, BLOCK: tl.constexpr) -> Span:
    if sequences.cu_seqlens is None:
        return Span(n, n * 0, sequences.tokens, n * ((sequences.tokens + BLOCK - 1) // BLOCK))
    else:
        start = boundary(sequences, n)
        return Span(n * 0, start, tl.maximum(boundary(sequences, n + 1), start), start // BLOCK + n)


@triton.jit
def sequence_at(sequences: Sequences, chunk_index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The last sequence that starts at or before `chunk_index`, or else the first."""
    chunk_index = chunk_index.to(tl.int32)
    if sequences.cu_seqlens is None:
        low = chunk_index // ((sequences.tokens + BLOCK - 1) // BLOCK).to(tl.int32)
    else:
        low, candidates = chunk_index * 0, sequences.total.to(tl.int32)
        while candidates > 1:  # as many iterations for any index, so a tensor of them works too
            middle = low + candidates // 2
            low = tl.where(boundary(sequences, middle) // BLOCK + middle <= chunk_index, middle, low)
            candidates -= candidates // 2
    return low.to(tl.int64)


@triton.jit
def whole_sequence(sequences: Sequences, n: tl.tensor, BLOCK: tl.constexpr = 1) -> Segment:
    span = span_of(sequences, n, BLOCK)
    slot, present = n, n >= 0
    if sequences.state_indices is not None:
        slot = tl.load(sequences.state_indices + n).to(tl.int64)
        present = (slot >= 0) & (slot < sequences.pool_size)
    return Segment(n, slot, span.end - span.start, span, n * 0, present)


@triton.jit
def chunk_at(sequences: Sequences, chunk_index: tl.tensor, BLOCK: tl.constexpr) -> tuple[Span, tl.tensor]:
    """The rows that `chunk_index` stands for, and whether their sequence is present.

    A spare index has none: its `end` is at most its `start`.
    """
    whole = whole_sequence(sequences, sequence_at(sequences, chunk_index, BLOCK), BLOCK)
    span = whole.span
    start = span.start + (chunk_index - span.chunk_index) * BLOCK
    end = tl.where(chunk_index >= span.chunk_index, tl.minimum(start + BLOCK, span.end), start)
    return Span(span.batch, start, end, chunk_index), whole.present


@triton.jit
def clear_padding(
    sequences: Sequences,
    out: tl.tensor,
    pitch: tl.tensor,
    chunk_index: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Zeroes those of the `chunk_index`-th block of output rows that belong to no sequence.

    `out` points at a head's first channel, and `row` and `channel` broadcast to one block.
    """
    if sequences.cu_seqlens is not None:
        if has_padding(sequences, chunk_index, row.shape[0]):
            token = chunk_index * row.shape[0] + row
            outside = (token < boundary(sequences, 0)) | (token >= boundary(sequences, sequences.total))
            tl.store(
                out + token * pitch + channel, 0.0, outside & (token < sequences.tokens) & (channel < WIDTH)
            )


@triton.jit
def has_padding(sequences: Sequences, chunk_index: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Whether the `chunk_index`-th block of rows reaches outside all sequences."""
    if sequences.cu_seqlens is None:
        return False
    else:
        start, end = chunk_index * BLOCK, tl.minimum((chunk_index + 1) * BLOCK, sequences.tokens)
        return (start < end) & (
            (start < boundary(sequences, 0)) | (end > boundary(sequences, sequences.total))
        )
