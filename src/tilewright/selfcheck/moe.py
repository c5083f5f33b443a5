"""Hard inputs for mixtures of experts."""

from typing import Any

import torch

from tilewright.epilogues.api import as_gate
from tilewright.gemm.problem import PLAIN
from tilewright.moe.api import moe, swiglu
from tilewright.moe.check import check
from tilewright.moe.dispatch import MOE
from tilewright.moe.problem import MoeOptions, MoeProblem
from tilewright.quant import quantize
from tilewright.runtime.tensors import specs_of
from tilewright.selfcheck.suite import Suite, error, normal


def _case(tokens: int) -> list[Any]:
    """Half of the pairs go to one expert, one expert gets none, and some ids are other ranks'."""
    ids = torch.stack([torch.zeros(tokens, dtype=torch.int64), torch.arange(tokens) % 6 - 1], 1)
    gate_up, down = (quantize(normal(*shape) / 16, "mxfp4") for shape in ((4, 192, 160), (4, 160, 96)))
    return [normal(tokens, 160), gate_up, down, ids.masked_fill(ids == 2, 9), normal(tokens, 2)]


def _typical() -> MoeProblem:
    x, gate_up, down, ids, weights = _case(1)
    tensors = x, None, gate_up.codes, gate_up.scales, down.codes, down.scales, ids, weights, None, None
    return check(specs_of(tensors), MoeOptions(PLAIN, "mxfp4", "mxfp4", as_gate(swiglu), False, ()))


SUITE = Suite(title="Mixture-of-experts backends, for bf16 and MXFP4", dispatcher=MOE, typical=_typical)


@SUITE.check("moe, with a crowded expert, an empty one and other ranks' ids", 5e-3)
def _routing(backend: str) -> float:
    cases = map(_case, (5, 300))
    return error(
        *((moe(x, *rest, backend=backend), moe(x.double(), *rest, backend="torch")) for x, *rest in cases)
    )
