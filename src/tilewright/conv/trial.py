"""The small, hard input on which a tuned convolution is tried."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.conv import reference
from tilewright.conv.problem import ConvOptions
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.trial import normals

Run = Callable[[Sequence[Any], ConvOptions], Any]


def trial_error(run: Run, device: torch.device) -> float:
    """Two layers on a ragged length, whose 96 channels take two accumulators. `run` allows TF32.

    One is causal and dilated, in bf16. The other is transposed, in float32.
    """
    tensors, errors = normals((2, 96, 301), (96, 96, 7), (96,)), []
    for dtype, options in (
        (torch.bfloat16, ConvOptions(left=18, dilation=3)),
        (torch.float32, ConvOptions(transposed=True, stride=2)),
    ):
        x, weight, bias = (y.to(dtype) for y in tensors)
        [got] = run([x.to(device), weight.to(device), None, bias.to(device)], options)
        errors.append(relative_error(got.cpu(), reference.convolve([x, weight, None, bias], options)[0]))
    return sum(errors)  # `max` could drop a NaN
