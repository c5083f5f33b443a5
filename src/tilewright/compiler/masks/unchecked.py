"""Descriptor accesses that `unmask` knows by their source file: every one in here loses its mask."""

import triton
import triton.language as tl


@triton.jit
def load(desc: tl.tensor_descriptor, offsets: tl.tuple) -> tl.tensor:
    return desc.load(offsets)


@triton.jit
def store(desc: tl.tensor_descriptor, offsets: tl.tuple, value: tl.tensor) -> None:
    desc.store(offsets, value)
