"""`moe` in plain PyTorch: the specification, the `torch` backend, and the source of gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.epilogues.operands import parse_graph
from tilewright.epilogues.reference import evaluate
from tilewright.gemm.problem import PLAIN
from tilewright.moe.check import out_dtype
from tilewright.moe.problem import MoeInputs, MoeOptions
from tilewright.quant import QuantizedTensor
from tilewright.runtime.modes import is_capturing


def moe(tensors: Sequence[Any], options: MoeOptions) -> list[Tensor]:
    """Computes an expert at a time, in float32, or in float64 if x is. It reads the routing on the host."""
    inputs: MoeInputs[Any] = MoeInputs._make(tensors)
    if is_capturing(inputs.x.device):
        raise RuntimeError("moe cannot be captured in a CUDA graph on the 'torch' backend")
    wide = torch.promote_types(out_dtype(inputs.x.dtype, options), torch.float32)

    def widen(format: str, codes: Tensor, scales: Any, index: Any) -> Tensor:
        if format == PLAIN:
            return codes[index].to(wide)
        return QuantizedTensor(format, codes[index], scales[index]).dequantize(wide)

    def project(x: Tensor, format: str, name: str, expert: int) -> Tensor:
        codes, scales, bias = (getattr(inputs, name + part) for part in ("", "_scales", "_bias"))
        return F.linear(
            x, widen(format, codes, scales, expert), bias if bias is None else bias[expert].to(wide)
        )

    x, ids = widen(options.x_format, inputs.x, inputs.x_scales, ...), inputs.expert_ids
    experts = [expert for expert in ids.unique().tolist() if 0 <= expert < len(inputs.down)]
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    with torch.autocast(x.device.type, enabled=False):
        # With none, an expert without rows still ties the output to the inputs, whose gradients are then 0.
        for expert in experts or range(len(inputs.down))[:1]:
            chosen = ids == expert
            [rows] = chosen.any(1).nonzero(as_tuple=True)
            both = project(x[rows], options.gate_up_format, "gate_up", expert)
            gate, up = (both[:, ::2], both[:, 1::2]) if options.interleaved else both.tensor_split(2, dim=1)
            [inner] = evaluate(parse_graph(options.graph), gate, [up], ())
            weights = inputs.expert_weights[rows].to(wide).where(chosen[rows], 0).sum(1, keepdim=True)
            out.index_add_(0, rows, weights * project(inner, options.down_format, "down", expert))
    return [out.to(out_dtype(inputs.x.dtype, options))]
