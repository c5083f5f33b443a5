"""`linear` as a `torch.library` op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.epilogues.api import NO_EPILOGUE
from tilewright.epilogues.op import define_op
from tilewright.epilogues.operands import parse_graph
from tilewright.gemm import dispatch, reference
from tilewright.gemm.check import check_shapes, out_dtype
from tilewright.gemm.problem import FIXED, PLAIN, LinearInputs, LinearOptions
from tilewright.quant import QuantizedTensor


def _allocate(tensors: Sequence[Any], options: LinearOptions) -> list[Tensor]:
    shape, x = check_shapes(LinearInputs._make(tensors[:FIXED]), options), tensors[0]
    return [x.new_empty(shape, dtype=out_dtype(x.dtype, options)) for _ in parse_graph(options.graph).outputs]


def _plain_gradients(
    tensors: Sequence[Any], options: LinearOptions, gradients: list[Tensor], wanted: list[Any]
) -> list[Any] | None:
    """With a quantised weight and no epilogue, as in QLoRA, x's gradient is one product."""
    if options.x_format != PLAIN or options.weight_format == PLAIN or options.graph != NO_EPILOGUE[0]:
        return None
    (x, _, codes, scales, bias), (wants_x, *_, wants_bias), (d_out,) = tensors, wanted, gradients
    # As in the forward pass, float16 is multiplied in bfloat16, whose range the scales need.
    dtype = torch.promote_types(*(torch.bfloat16 if y.itemsize == 2 else y.dtype for y in (x, d_out)))
    d_x = d_bias = None
    if wants_x:
        weight = QuantizedTensor(options.weight_format, codes, scales).dequantize(dtype)
        with torch.autocast(x.device.type, enabled=False):
            d_x = (d_out.to(dtype) @ weight).to(x.dtype)
    if wants_bias:
        d_bias = d_out.to(torch.promote_types(dtype, torch.float32)).sum_to_size(bias.shape).to(bias.dtype)
    return [d_x, None, None, None, d_bias]


call = define_op(
    "linear", LinearInputs._fields, LinearOptions, dispatch.run, _allocate, reference.linear, _plain_gradients
)
