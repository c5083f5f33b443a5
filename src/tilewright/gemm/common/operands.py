"""Loads tiles of an operand from its standard layout, and multiplies them, in plain Triton."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.primitives.matrices import Matrix, pointers
from tilewright.quant.formats import FORMATS


class OperandArguments(NamedTuple):
    codes: Matrix
    scales: Matrix | None
    rows: int
    vectors: int
    """The codes in a row, counted in vectors. A mask that counts vectors never cuts one in two."""
    VECTOR: tl.constexpr
    FORMAT: tl.constexpr
    GROUP: tl.constexpr
    """The elements that share a scale."""


@triton.jit
def multiply_tiles(
    x: OperandArguments,
    weight: OperandArguments,
    row: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
    plane: tl.tensor = 0,
) -> tl.tensor:
    """The portable main loop, over the K tiles from `first` to `end`. Both indices are columns.

    `OPERAND` is the dtype that the tensor cores take, or None if they take MXFP4 as it is.
    """
    acc = tl.zeros([row.shape[0], channel.shape[0]], tl.float32)
    for k_tile in range(first, end):
        if OPERAND is None:
            a = load_codes(x, row, k_tile, BLOCK_K // 2)
            b = load_codes(weight, channel, k_tile, BLOCK_K // 2, plane)
            a_scales = load_scales(x, row, k_tile, BLOCK_K)
            b_scales = load_scales(weight, channel, k_tile, BLOCK_K, plane)
            acc = tl.dot_scaled(a, a_scales, "e2m1", b.T, b_scales, "e2m1", acc)
        else:
            a, b = load_tile(x, row, k_tile, BLOCK_K), load_tile(weight, channel, k_tile, BLOCK_K, plane)
            acc = tl.dot(a.to(OPERAND), b.to(OPERAND).T, acc, input_precision="ieee")
    return acc


@triton.jit
def load_tile(
    operand: OperandArguments, row: tl.tensor, k_tile: tl.tensor, BLOCK_K: tl.constexpr, plane: tl.tensor = 0
) -> tl.tensor:
    """The elements from `k_tile * BLOCK_K` on, exactly or in float32. `row` is a column of indices.

    Past the matrix they are 0, and nothing is read.
    """
    if operand.FORMAT == "mxfp4":
        codes = load_codes(operand, row, k_tile, BLOCK_K // 2, plane)
        elements = tl.join(e2m1(codes), e2m1(codes >> 4))
        return scale(elements, e8m0(load_scales(operand, row, k_tile, BLOCK_K, plane)), BLOCK_K)
    elif operand.FORMAT == "int4":
        codes = load_codes(operand, row, k_tile, BLOCK_K // 8, plane)
        elements = (codes[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :] & 15) - 8
        scales = load_scales(operand, row, k_tile, BLOCK_K, plane)
        return scale(elements.to(tl.float32), scales.to(tl.float32), BLOCK_K)
    elif operand.FORMAT == "int8":
        # Transposed, or Triton gives x's copy this one's run of 16 elements, and x touches twice the sectors.
        column = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        inside = (operand.rows > row.T) & (column < operand.vectors * operand.VECTOR)
        return tl.load(pointers(operand.codes, row.T, column, plane), inside, 0).T
    else:
        return load_codes(operand, row, k_tile, BLOCK_K, plane)


@triton.jit
def load_codes(
    operand: OperandArguments, row: tl.tensor, k_tile: tl.tensor, WIDTH: tl.constexpr, plane: tl.tensor = 0
) -> tl.tensor:
    column = k_tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < operand.rows) & (column < operand.vectors * operand.VECTOR)
    return tl.load(pointers(operand.codes, row, column, plane), inside, 0)


@triton.jit
def load_scales(
    operand: OperandArguments, row: tl.tensor, k_tile: tl.tensor, BLOCK_K: tl.constexpr, plane: tl.tensor = 0
) -> tl.tensor:
    """Loads the scales of a K tile's groups, or of the one group in which it lies."""
    inside = row < operand.rows
    if BLOCK_K <= operand.GROUP:
        group = k_tile * BLOCK_K // operand.GROUP + tl.arange(0, 1)[None, :]
    else:
        group = k_tile * (BLOCK_K // operand.GROUP) + tl.arange(0, BLOCK_K // operand.GROUP)[None, :]
        inside &= group * codes_in_group(operand.FORMAT, operand.GROUP) < operand.vectors * operand.VECTOR
    return tl.load(pointers(operand.scales, row, group, plane), inside, 0)


@triton.constexpr_function
def codes_in_group(format: str, group: int) -> int:
    return group // FORMATS[format].per_code


@triton.jit
def scale(elements: tl.tensor, scales: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    return (elements.reshape(HEIGHT, GROUPS, BLOCK_K // GROUPS) * scales[:, :, None]).reshape(HEIGHT, BLOCK_K)


@triton.jit
def e2m1(codes: tl.tensor) -> tl.tensor:
    """The low nibbles. Their bits make a float16 that is 2^14 too small, subnormals included."""
    bits = codes.to(tl.uint16)
    half = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 16384.0


@triton.jit
def e8m0(scales: tl.tensor) -> tl.tensor:
    """A byte is a float32's exponent, but 0 means the subnormal 2^-127, and 255 means NaN."""
    bits = scales.to(tl.int32) << 23
    return tl.where((scales == 0) | (scales == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)
