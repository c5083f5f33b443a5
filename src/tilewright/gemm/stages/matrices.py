"""A matrix with any strides, as a kernel argument."""

from typing import NamedTuple

import triton
import triton.language as tl


class Matrix(NamedTuple):
    data: tl.tensor
    pitch: int | None
    """From row to row, in vectors: that tells the compiler how wide its accesses may be."""
    step: int | tl.constexpr | None
    """From column to column. Either stride is None along an axis where nothing varies."""
    VECTOR: tl.constexpr


@triton.jit
def pointers(matrix: Matrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Of the smallest shape that covers what varies. Offsets are 64-bit because the strides are."""
    result = matrix.data
    if matrix.pitch is not None:
        result = result + row * (matrix.pitch * matrix.VECTOR)
    if matrix.step is not None:
        result = result + column * matrix.step
    return result
