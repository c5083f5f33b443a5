"""The activation between the two filters, which both kernels share."""

import triton
import triton.language as tl

from tilewright.epilogues.device import sine_squared


@triton.jit
def load_parameters(parameters: tl.tuple, channel: tl.tensor, LOGSCALE: tl.constexpr) -> tl.tuple:
    """Alpha, and the factor of the sine's square."""
    values = [tl.load(parameter + channel).to(tl.float32) for parameter in parameters]
    if LOGSCALE:
        values = [tl.exp(value) for value in values]
    if len(parameters) == 1:
        return values[0], tl.where(tl.abs(values[0]) < 1e-9, 0.0, 1 / values[0])
    else:
        return values[0], 1 / (values[1] + 1e-9)


@triton.jit
def snake(x: tl.tensor, alpha: tl.tensor, gain: tl.tensor, FAST_SINE: tl.constexpr) -> tl.tensor:
    """The hardware's sine errs by 4e-7, which a 16-bit result does not show."""
    if FAST_SINE:
        sine = tl.inline_asm_elementwise(
            "sin.approx.ftz.f32 $0, $1;", "=f,f", [alpha * x], tl.float32, True, 1
        )
        return x + gain * sine * sine
    else:
        return x + gain * sine_squared(alpha * x)
