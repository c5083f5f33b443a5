"""From an expert's sums to the values that a product stores: row scales, the bias, and the activation."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.epilogues.device import evaluate, output_of
from tilewright.moe.common.routing import RowBuffer
from tilewright.primitives.matrices import Matrix, pointers


class ExpertEpilogue(NamedTuple):
    row_scales: Matrix | None
    bias: Matrix | None
    target: RowBuffer
    width: tl.int64
    SCALED: tl.constexpr
    BIASED: tl.constexpr
    GATED: tl.constexpr
    """Whether this is the first product, whose activation is `GRAPH`."""
    INTERLEAVED: tl.constexpr
    GRAPH: tl.constexpr


@triton.jit
def weight_row(epilogue: ExpertEpilogue, column: tl.tensor, is_up: tl.tensor) -> tl.tensor:
    """The row of `gate_up` from which a column's gate comes, or its up."""
    return 2 * column + is_up if epilogue.INTERLEAVED else column + is_up * epilogue.width.to(tl.int32)


@triton.jit
def load_factors(
    epilogue: ExpertEpilogue,
    expert: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    adds_bias: tl.tensor = True,
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and the biases of some rows of the weight, in their own dtypes."""
    scale, bias = 1.0, -0.0
    if epilogue.SCALED:
        scale = tl.load(pointers(epilogue.row_scales, expert, row), exists, 0.0)
    if epilogue.BIASED:
        bias = tl.load(pointers(epilogue.bias, expert, row), exists & adds_bias, 0.0)
    return scale, bias


@triton.jit
def with_factors(sums: tl.tensor, factors: tl.tuple) -> tl.tensor:
    return sums * tl.cast(factors[0], tl.float32) + tl.cast(factors[1], tl.float32)


@triton.jit
def activate(epilogue: ExpertEpilogue, gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    result, _ = tl.broadcast(evaluate(epilogue.GRAPH, (gate, up))[output_of(epilogue.GRAPH, 0)], gate)
    return result
