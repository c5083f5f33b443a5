"""`tw.linear`: the user's arguments in, one flat call out."""

from typing import Any

import torch
from torch import Tensor

from tilewright.epilogues.api import BoundEpilogue, Epilogue, as_bound
from tilewright.gemm import op
from tilewright.gemm.problem import PLAIN, LinearOptions
from tilewright.quant import QuantizedTensor
from tilewright.runtime.compat import is_any_autocast_enabled
from tilewright.runtime.modes import autocast


def linear(
    x: Tensor | QuantizedTensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    epilogue: Epilogue | BoundEpilogue | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Any:
    """`epilogue(x @ weight.T + bias)`, with the sum and the epilogue in float32.

    Args:
        x: [..., K]; bfloat16, float16 or MXFP4 for the GPU kernels.
        weight: [N, K], quantised or in x's dtype.
        bias: [N], or any shape that broadcasts to the output.
        epilogue: Made with `@tw.epilogue`, and bound if it has operands.
        out_dtype: x's dtype by default, and bfloat16 for MXFP4.
        backend: "auto" for the fastest that takes the call, "triton" or "torch".

    Returns:
        The output, [..., N]; or a tuple of outputs, if the epilogue returns one.
    """
    graph, several, operands, numbers = as_bound(epilogue)
    x_format, x_codes, x_scales = split_operand("x", x)
    weight_format, weight_codes, weight_scales = split_operand("weight", weight)
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias must be a torch.Tensor, got {type(bias).__name__}")
    if is_any_autocast_enabled():
        x_codes, weight_codes = autocast(x_codes), autocast(weight_codes)
    tensors = (x_codes, x_scales, weight_codes, weight_scales, bias, *operands)
    outputs = op.call(tensors, LinearOptions(x_format, weight_format, graph, numbers, out_dtype), backend)
    return tuple(outputs) if several else outputs[0]


def split_operand(name: str, operand: Any) -> tuple[str, Tensor, Tensor | None]:
    if isinstance(operand, QuantizedTensor):
        return operand.format, operand.codes, operand.scales
    if isinstance(operand, Tensor):
        return PLAIN, operand, None
    raise TypeError(f"{name} must be a torch.Tensor or a QuantizedTensor, got {type(operand).__name__}")
