"""The frozen description of one `moe` call, and the tensors that go with it."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch

from tilewright.epilogues.graph import Graph
from tilewright.gemm.problem import PLAIN, MatmulOperand
from tilewright.runtime.tensors import T, View


class MoeInputs(NamedTuple, Generic[T]):
    """A call's tensors, or their specs. In a program, scratch and the output follow them."""

    x: T
    x_scales: T | None
    gate_up: T
    gate_up_scales: T | None
    down: T
    down_scales: T | None
    expert_ids: T
    expert_weights: T
    gate_up_bias: T | None
    down_bias: T | None


class MoeOptions(NamedTuple):
    x_format: str
    gate_up_format: str
    down_format: str
    graph: str
    interleaved: bool
    numbers: tuple[float, ...]
    """Always empty, since an activation has no operands."""


class Projection(NamedTuple):
    """One of the two products, for all experts."""

    weight: MatmulOperand
    row_scales: View | None
    """[E, N], for a format with one scale in a row."""
    bias: View | None
    k: int
    width: int
    """The columns of its result."""
    activation: Graph | None
    """With one, each column comes from two rows of the weight."""

    @property
    def rows_per_column(self) -> int:
        return 1 if self.activation is None else 2


@dataclass(frozen=True)
class MoeProblem:
    x: MatmulOperand
    gate_up: Projection
    down: Projection
    expert_ids: View
    expert_weights: View
    tokens: int
    top_k: int
    experts: int
    interleaved: bool
    out_dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.x.codes.spec.device

    @property
    def padded_k(self) -> int:
        """The power of two that holds `top_k`."""
        return 1 << (self.top_k - 1).bit_length()

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    def product_dtype(self, projection: Projection) -> torch.dtype:
        """The dtype of the tensor cores' operands. Scaled weights need bf16's range."""
        return self.out_dtype if projection.weight.format == PLAIN else torch.bfloat16

    @property
    def is_empty(self) -> bool:
        return 0 in (self.pairs, self.experts, self.down.k, self.down.width)

    def why_no_kernel(self) -> str | None:
        if self.out_dtype not in (torch.bfloat16, torch.float16):
            return f"needs bfloat16, float16 or MXFP4 activations, got {self.out_dtype}"
        if self.pairs >= 1 << 29:
            return f"needs fewer than 2^29 pairs of a token and an expert, got {self.pairs}"
        return None
