"""The small, hard inputs on which a tuned mixture of experts is tried."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.epilogues import ops
from tilewright.epilogues.trace import trace
from tilewright.gemm.problem import PLAIN
from tilewright.moe import reference
from tilewright.moe.problem import MoeOptions
from tilewright.quant import quantize
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.trial import normals

COUNTS = (1, 0, 17, 33, 100, 150, 180, 300)
"""The rows of each expert, which reach every height of a tile."""


def trial_error(run: Callable[[Sequence[Any], MoeOptions], Any], device: torch.device) -> float:
    """Ragged MXFP4 experts, on a few tokens and on many."""
    experts, ids = len(COUNTS), torch.tensor(COUNTS, device="cpu")
    ids = torch.arange(experts, device="cpu").repeat_interleave(ids)[:, None]
    *matrices, x, weights = normals((experts, 320, 288), (experts, 288, 160), (len(ids), 288), ids.shape)
    gate_up, down = (quantize(matrix / 16, "mxfp4") for matrix in matrices)
    graph, _ = trace(lambda gate, up: ops.silu(gate) * up)
    options = MoeOptions(PLAIN, "mxfp4", "mxfp4", graph.to_json(), False, ())

    def error(rows: slice) -> float:
        operands = x[rows], None, gate_up.codes, gate_up.scales, down.codes, down.scales
        tensors = *operands, ids[rows], weights[rows], None, None
        [got] = run([None if t is None else t.to(device) for t in tensors], options)
        return relative_error(got.cpu(), reference.moe(tensors, options)[0])

    return max(error(slice(3)), error(slice(None)))
