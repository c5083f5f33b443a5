"""`tw.moe`: the user's arguments in, one flat call out."""

from torch import Tensor

from tilewright.epilogues import ops
from tilewright.epilogues.api import Epilogue, as_gate, epilogue
from tilewright.gemm.api import split_operand
from tilewright.moe import op
from tilewright.moe.problem import MoeOptions
from tilewright.quant import QuantizedTensor
from tilewright.runtime.compat import is_any_autocast_enabled
from tilewright.runtime.modes import autocast


@epilogue
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return ops.silu(gate) * up


def moe(
    x: Tensor | QuantizedTensor,
    gate_up: Tensor | QuantizedTensor,
    down: Tensor | QuantizedTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Epilogue = swiglu,
    interleaved: bool = False,
    *,
    backend: str = "auto",
) -> Tensor:
    """Runs each token through its experts, and sums their outputs with the router's weights.

    An expert computes `activation(gate, up) @ down.T + down_bias`, where `gate` and `up` are the two parts of
    `x @ gate_up.T + gate_up_bias`.

    Args:
        x: [T, H]; bfloat16, float16 or MXFP4 for the GPU kernels.
        gate_up: [E, 2 I, H], quantised or in x's dtype.
        down: [E, H, I], likewise.
        expert_ids: [T, top_k], int32 or int64. An id outside 0..E-1 is another rank's, and adds nothing.
        expert_weights: [T, top_k].
        gate_up_bias: [E, 2 I].
        down_bias: [E, H].
        activation: Made with `@tw.epilogue`, from a function of `gate` and `up`.
        interleaved: Whether the rows of `gate_up` alternate between gate and up. Otherwise all of gate's
            come first.
        backend: "auto" for the fastest that takes the call, "triton" or "torch".

    Returns:
        [T, H], in x's dtype, or bfloat16 for MXFP4.
    """
    x_format, x_codes, x_scales = split_operand("x", x)
    gate_up_format, gate_up_codes, gate_up_scales = split_operand("gate_up", gate_up)
    down_format, down_codes, down_scales = split_operand("down", down)
    for name, tensor in (("expert_ids", expert_ids), ("expert_weights", expert_weights)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    for name, bias in (("gate_up_bias", gate_up_bias), ("down_bias", down_bias)):
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor or None, got {type(bias).__name__}")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be a bool, got {type(interleaved).__name__}")
    if is_any_autocast_enabled():
        x_codes, gate_up_codes, down_codes = map(autocast, (x_codes, gate_up_codes, down_codes))
    operands = (x_codes, x_scales, gate_up_codes, gate_up_scales, down_codes, down_scales)
    options = MoeOptions(x_format, gate_up_format, down_format, as_gate(activation), interleaved, ())
    return op.call((*operands, expert_ids, expert_weights, gate_up_bias, down_bias), options, backend)[0]
