"""A tensor of up to four axes with any strides, as a kernel argument."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.runtime.tensors import TensorSpec


class Strides(NamedTuple):
    """The outer strides count vectors, which tells the compiler how wide its accesses may be."""

    batch: int
    row: int
    head: int
    channel: int | tl.constexpr
    vector: tl.constexpr


class Strided(NamedTuple):
    data: tl.tensor
    strides: Strides


def strides_of(spec: TensorSpec) -> Strides:
    """The last axis of a [B, T, H] tensor holds heads, and is never read in vectors."""
    vector = spec.vector_width if len(spec.shape) == 4 else 1
    batch, row, head = (stride // vector for stride in spec.strides[:3])
    channel = tl.constexpr(1) if vector > 1 else spec.strides[-1]
    return Strides(batch, row, head, channel, tl.constexpr(vector))


@triton.jit
def element(x: Strided, batch: tl.tensor, row: tl.tensor, head: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Pointers to `x[batch, row, head, channel]`, broadcast. Offsets are 64-bit because the strides are."""
    s = x.strides
    return x.data + (batch * s.batch + row * s.row + head * s.head) * s.vector + channel * s.channel


@triton.jit
def tile_of(
    x: Strided, batch: tl.tensor, start: tl.tensor, head: tl.tensor, row: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    """`element(x, batch, start + row, head, channel)`, with less arithmetic for each pointer."""
    s = x.strides
    return element(x, batch, start, head, channel) + row * (s.row * s.vector)


@triton.jit
def rows_on(pointers: tl.tensor, x: Strided, rows: tl.tensor) -> tl.tensor:
    """Moves pointers into `x` on by some rows."""
    return pointers + rows * x.strides.row * x.strides.vector
