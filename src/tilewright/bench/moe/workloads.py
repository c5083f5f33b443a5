"""The mixtures of experts that Tilewright is measured on, with random MXFP4 weights."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.epilogues import ops
from tilewright.epilogues.api import epilogue
from tilewright.moe.api import moe
from tilewright.quant import QuantizedTensor

SKEW = 1.2
"""Under skewed routing, an expert's popularity is its rank to the minus this power."""


@epilogue
def gpt_oss(gate: Any, up: Any) -> Any:
    gate = ops.minimum(gate, 7.0)
    return (ops.clamp(up, -7.0, 7.0) + 1) * gate * ops.sigmoid(1.702 * gate)


@epilogue
def kimi_k3(gate: Any, up: Any) -> Any:
    return 100 * ops.tanh(gate * 0.25) * ops.sigmoid(gate) * ops.tanh(up * 0.04)


@dataclass(frozen=True)
class MoeModel:
    experts: int
    """Those on this rank, which are the first of `ranks` times as many."""
    top_k: int
    hidden: int
    inner: int
    ranks: int
    is_gpt_oss: bool
    """If so its gate and up are interleaved and have biases. Otherwise it has Kimi K3's activation."""


MODELS = {
    "gpt-oss-20b": MoeModel(experts=32, top_k=4, hidden=2880, inner=2880, ranks=1, is_gpt_oss=True),
    "gpt-oss-120b": MoeModel(experts=128, top_k=4, hidden=2880, inner=2880, ranks=1, is_gpt_oss=True),
    "Kimi K3, one rank of 16": MoeModel(
        experts=56, top_k=16, hidden=3584, inner=3072, ranks=16, is_gpt_oss=False
    ),
}


class Batch(NamedTuple):
    x: Tensor
    logits: Tensor
    ids: Tensor
    weights: Tensor


class Experts(NamedTuple):
    model: MoeModel
    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """Those of `tw.moe`."""
        form = {
            "activation": gpt_oss if self.model.is_gpt_oss else kimi_k3,
            "interleaved": self.model.is_gpt_oss,
        }
        routing = {"x": batch.x, "expert_ids": batch.ids, "expert_weights": batch.weights}
        return {name: getattr(self, name) for name in self._fields[1:]} | routing | form

    def solve(self, batch: Batch, rows: Tensor) -> Tensor:
        """Some rows of the result, in float64."""
        sample = Batch(batch.x[rows].double(), *(x[rows] for x in batch[1:]))
        return moe(**self.arguments(sample), backend="torch")


def make_experts(model: MoeModel, device: torch.device) -> Experts:
    def weight(n: int, k: int) -> QuantizedTensor:
        shape, exponent = (model.experts, n), 127 - round(math.log2(3 * k**0.5))  # a code's size is about 3
        codes = torch.randint(256, (*shape, k // 2), dtype=torch.uint8, device=device)
        scales = torch.randint(
            exponent - 1, exponent + 1, (*shape, k // 32), dtype=torch.uint8, device=device
        )
        return QuantizedTensor("mxfp4", codes, scales)

    def bias(n: int) -> Tensor | None:
        return (0.1 * torch.randn(model.experts, n, device=device)).bfloat16() if model.is_gpt_oss else None

    both = 2 * model.inner
    return Experts(
        model, weight(both, model.hidden), weight(model.hidden, model.inner), bias(both), bias(model.hidden)
    )


def make_batch(model: MoeModel, tokens: int, skewed: bool, device: torch.device) -> Batch:
    """Each token draws its experts without replacement. Each batch has its own popular ones."""
    experts = model.experts * model.ranks
    logits = -torch.empty(tokens, experts, device=device).exponential_().log()
    if skewed:
        logits -= SKEW * (1.0 + torch.randperm(experts, device=device)).log()
    top, ids = logits.topk(model.top_k)
    x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
    return Batch(x, logits, ids, top.softmax(1).bfloat16())
