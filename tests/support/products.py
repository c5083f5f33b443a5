"""Inputs and assertions that the tests of `linear` share."""

import torch

import tilewright as tw
from tests.support.cases import DEVICE
from tilewright.runtime.accuracy import relative_error

FORMATS = ["plain", "mxfp4", "int8", "int4"]
TOLERANCE = 3e-3
"""Rounding to bf16 alone errs by 1.7e-3."""


def normal(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator(DEVICE).manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def make_weight(n, k, format, dtype=torch.bfloat16):
    """Neighbouring rows and blocks differ in size, so that a scale in the wrong place shows."""
    sizes = normal(n, -(-k // 32), dtype=torch.float32).exp().repeat_interleave(32, dim=1)[:, :k]
    weight = (normal(n, k, dtype=torch.float32, seed=1) * sizes / max(k, 1) ** 0.5 / 3).to(dtype)
    return quantized(weight, format)


def quantized(weight, format):
    """`format` can be "plain", or name a group size, as "int4:32" does."""
    name, _, group = format.partition(":")
    return weight if name == "plain" else tw.quantize(weight, name, group_size=int(group) if group else None)


def exact(x):
    return x.dequantize(torch.float64) if isinstance(x, tw.QuantizedTensor) else x.double()


def product(x, weight):
    return exact(x) @ exact(weight).T


def assert_close(got, want, tolerance=TOLERANCE):
    assert got.shape == want.shape
    assert got.is_contiguous()
    assert relative_error(got, want) <= tolerance


def linear(x, weight, *args, backend, **options):
    """Triton's interpreter truncates when it converts to bf16, so there the kernel writes float32."""
    if DEVICE == "cpu" and backend == "triton" and "out_dtype" not in options:
        return tw.linear(x, weight, *args, backend=backend, out_dtype=torch.float32, **options)
    return tw.linear(x, weight, *args, backend=backend, **options)
