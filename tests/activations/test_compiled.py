"""Snake compiles for each GPU. Needs no GPU."""

import functools

import pytest

pytest.importorskip("triton")

import torch

import tilewright as tw
from tests.activations.test_anti_aliased import arguments
from tests.support import absent_gpu
from tests.support.absent_gpu import compiles
from tests.support.binaries import spills
from tests.support.products import normal
from tilewright.activations.anti_aliased.op import ANTI_ALIASED, anti_aliased_snake
from tilewright.activations.dispatch import SNAKE
from tilewright.runtime.device import SHARED_LIMITS


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_both_passes_compile_and_fit(arch):
    x = normal(2, 8, 64)
    alpha = x[0, :, :1].contiguous()
    y = tw.snake(x.requires_grad_(), alpha)
    for name, call in {"forward": lambda: tw.snake(x, alpha), "backward": lambda: y.backward(x)}.items():
        [binary] = absent_gpu.build(SNAKE, call, arch)
        assert binary.name == f"snake_{name}"
        assert binary.shared_bytes <= SHARED_LIMITS[arch]


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_the_anti_aliased_kernel_stays_in_registers(arch):
    x, *rest = arguments((1, 24, 64), torch.bfloat16)
    call = functools.partial(anti_aliased_snake, x.mT.contiguous().mT, *rest)
    [binary] = absent_gpu.build(ANTI_ALIASED, call, arch, "triton")
    assert binary.shared_bytes == 0
    assert not any(map(spills, binary.loops))
    if arch.startswith("sm_"):
        [binary] = absent_gpu.build(ANTI_ALIASED, call, arch)
        assert binary.instructions["HMMA"]
        assert binary.shared_bytes == 0
        assert not spills(binary.instructions)
