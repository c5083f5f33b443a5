"""From a tile of float32 sums to memory, through the epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.epilogues.device import evaluate, output_of
from tilewright.gemm.stages.matrices import Matrix, pointers
from tilewright.gemm.stages.work import Work, count_parts
from tilewright.runtime.overlap import admit_next, await_previous


class Ending(NamedTuple):
    numbers: tuple[float, ...]
    operands: tuple[Matrix, ...]
    outputs: tuple[tl.tensor, ...]
    """Each is [parts, M, N], contiguous."""
    rows: int
    vectors: int
    """Of channels in a row."""
    VECTOR: tl.constexpr
    GRAPH: tl.constexpr
    PLACES: tl.constexpr
    """For each of the graph's operands: its index in `operands`, or `~index` in `numbers`."""


@triton.constexpr_function
def count_operands(places: Any) -> int:
    return len(places.indices)


@triton.constexpr_function
def place_of(places: Any, operand: int) -> int:
    return places.indices[operand]


@triton.jit
def finish_tile(ending: Ending, acc: tl.tensor, part: tl.tensor, row: tl.tensor, column: tl.tensor) -> None:
    """`row` is a column of indices, and `column` a row of them."""
    columns = ending.vectors * ending.VECTOR
    in_rows, in_columns = row < ending.rows, column < columns
    values = (acc,)
    for n in tl.static_range(count_operands(ending.PLACES)):
        if place_of(ending.PLACES, n) < 0:
            values = values + (tl.cast(ending.numbers[~place_of(ending.PLACES, n)], tl.float32),)
        else:
            values = values + (
                load(ending.operands[place_of(ending.PLACES, n)], row, column, in_rows, in_columns),
            )
    values = evaluate(ending.GRAPH, values)
    offset = (part * ending.rows + row) * columns + column
    for n in tl.static_range(len(ending.outputs)):
        tl.store(ending.outputs[n] + offset, values[output_of(ending.GRAPH, n)], in_rows & in_columns)


@triton.jit
def load(
    operand: Matrix, row: tl.tensor, column: tl.tensor, in_rows: tl.tensor, in_columns: tl.tensor
) -> tl.tensor:
    mask = True
    if operand.pitch is not None:
        mask = in_rows
    if operand.step is not None:
        mask = in_columns & mask
    return tl.load(pointers(operand, row, column), mask).to(tl.float32)


@triton.jit
def linear_reduce(
    partials: tl.tensor,
    work: Work,
    most_parts: tl.tensor,
    ending: Ending,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds the pieces' sums in order, for some channels of one row."""
    admit_next(OVERLAP)
    columns = ending.vectors * ending.VECTOR
    blocks = tl.cdiv(columns, BLOCK).to(tl.int32)
    row = tl.program_id(0) // blocks + tl.arange(0, 1)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    parts = tl.max_constancy(count_parts(work, column // CHANNELS), [1, CHANNELS])
    acc = tl.zeros([1, BLOCK], tl.float32)
    await_previous(OVERLAP)
    IN_FLIGHT: tl.constexpr = 6
    for first in range(0, most_parts.to(tl.int32), IN_FLIGHT):
        for n in tl.static_range(IN_FLIGHT):
            source = partials + ((first + n) * ending.rows + row) * columns + column
            acc += tl.load(source, (column < columns) & (first + n < parts), 0.0)
    finish_tile(ending, acc, 0, row, column)
