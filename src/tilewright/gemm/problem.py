"""The frozen description of one `linear` call, and the tensors that go with it."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch

from tilewright.epilogues.graph import Graph
from tilewright.quant.formats import FORMATS
from tilewright.runtime.tensors import T, View

PLAIN = "plain"
"""The format of an operand that is not quantised."""


class LinearInputs(NamedTuple, Generic[T]):
    """A call's tensors, or their specs. The epilogue's operands follow them, with None for a number."""

    x: T
    x_scales: T | None
    weight: T
    weight_scales: T | None
    bias: T | None


FIXED = len(LinearInputs._fields)


class LinearOptions(NamedTuple):
    x_format: str
    weight_format: str
    graph: str
    numbers: tuple[float, ...]
    """The epilogue's operands that are no tensors."""
    out_dtype: torch.dtype | None


class MatmulOperand(NamedTuple):
    """The activations, [M, K], or the weight, [N, K]."""

    format: str
    codes: View
    """The quantised codes, or the elements of a plain operand."""
    scales: View | None
    """The scales that vary along K. A scale for a whole row belongs to the epilogue."""

    @property
    def group(self) -> int:
        """The elements that share one of `scales`, or 0 if there are none."""
        if self.scales is None:
            return 0
        return self.codes.spec.shape[-1] * FORMATS[self.format].per_code // max(self.scales.spec.shape[-1], 1)


@dataclass(frozen=True)
class LinearProblem:
    x: MatmulOperand
    weight: MatmulOperand
    m: int
    n: int
    k: int
    graph: Graph
    """The whole epilogue: a row's scale, the bias, and then the user's function."""
    operands: tuple[View | float, ...]
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    inputs: int
    """The number of the call's tensors, None included. In a program, scratch and the outputs follow them."""

    @property
    def device(self) -> torch.device:
        return self.x.codes.spec.device

    @property
    def views(self) -> list[View]:
        parts: tuple[Any, ...] = (*self.x[1:], *self.weight[1:], *self.operands)
        return [part for part in parts if isinstance(part, View)]

    @property
    def x_dtype(self) -> torch.dtype:
        """MXFP4 values are exact in bf16."""
        return self.x.codes.spec.dtype if self.x.format == PLAIN else torch.bfloat16

    @property
    def product_dtype(self) -> torch.dtype:
        """The dtype of the tensor cores' operands. Scaled weights need bf16's range."""
        return self.x_dtype if self.weight.format == PLAIN else torch.bfloat16

    def why_no_kernel(self) -> str | None:
        if self.x_dtype not in (torch.bfloat16, torch.float16):
            return f"needs bfloat16, float16 or MXFP4 activations, got {self.x_dtype}"
        if torch.float64 in (self.out_dtype, *(view.spec.dtype for view in self.views)):
            return "has no float64 arithmetic"
        return None
