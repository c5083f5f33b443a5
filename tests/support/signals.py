"""Inputs and assertions that the tests of convolutions share."""

import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.products import normal
from tilewright.runtime.accuracy import relative_error

TOLERANCE = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 4e-4, torch.float64: 1e-14}
"""That of float32 is TF32's, which PyTorch allows in convolutions by default."""


@tw.epilogue
def residual_snake(acc, skip, alpha):
    total = acc + skip
    return total, tw.ops.snake(total, alpha)


def channels_last(x):
    return x.mT.contiguous().mT


def dtype_for(backend):
    """Triton's interpreter truncates when it converts to bf16."""
    return torch.float16 if DEVICE == "cpu" and backend in ("triton", "short") else torch.bfloat16


def layer(inputs, outputs, taps, length, dtype, *, batch=2, groups=1, transposed=False):
    """An input, a weight and a bias."""
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    weight = normal(first, second // groups, taps, dtype=torch.float32) / (taps * inputs // groups) ** 0.5
    x = channels_last(normal(batch, inputs, length, dtype=dtype))
    return x, weight.to(dtype), normal(outputs, dtype=dtype)


def exact(x, weight, bias=None, *, transposed=False, **options):
    function = F.conv_transpose1d if transposed else F.conv1d
    return function(x.double(), weight.double(), None if bias is None else bias.double(), **options)


def convolve(x, weight, bias=None, *, transposed=False, **options):
    return (tw.conv_transpose1d if transposed else tw.conv1d)(x, weight, bias, **options)


def assert_close(got, want, tolerance=None):
    assert got.shape == want.shape
    assert got.mT.is_contiguous()
    assert relative_error(got, want) <= (tolerance or TOLERANCE[got.dtype])
