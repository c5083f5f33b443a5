"""The convolutions compile for each GPU, into the instructions that matter. Needs no GPU."""

import re

import pytest
import torch

pytest.importorskip("triton")

import tilewright as tw
from tests.support import absent_gpu
from tests.support.absent_gpu import compiles
from tests.support.binaries import PRODUCTS, main_loop, spills
from tests.support.signals import layer, residual_snake
from tilewright.conv.dispatch import CONVOLUTION
from tilewright.runtime.device import SHARED_LIMITS


def build(case, arch, backend, function="conv1d"):
    return absent_gpu.build(CONVOLUTION, lambda: getattr(tw, function)(**case), arch, backend)


def convolution(channels, taps, groups=1, dtype=torch.bfloat16):
    x, weight, bias = layer(channels, channels, taps, 16, dtype, groups=groups)
    bound = residual_snake.bind(skip=x, alpha=bias[:, None])
    options = {"padding": taps // 2, "groups": groups, "epilogue": bound}
    return {"input": x.contiguous(), "weight": weight, "bias": bias} | options


@pytest.mark.sample
@pytest.mark.parametrize(
    ("function", "channels", "taps", "dtype"),
    [
        ("conv1d", 192, 1, torch.bfloat16),
        ("conv_transpose1d", 96, 7, torch.bfloat16),
        ("conv_transpose1d", 192, 7, torch.float32),
    ],
    ids=str,
)
@compiles
def test_hoppers_convolution_overlaps_its_wgmmas_and_stores_whole_vectors(function, channels, taps, dtype):
    product = build(convolution(channels, taps, dtype=dtype), "sm_90", "hopper", function)[-1]
    loop = main_loop(product)
    assert product.instructions["UTMALDG"]
    assert loop["WARPGROUP"] < loop["HGMMA"]
    assert not spills(product.instructions)
    assert not product.stale_descriptors
    assert set(re.findall(r"st\.global\S*", product.assembly)) == {"st.global.v4.b32"}


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_the_portable_convolutions_compile_and_fit(arch):
    dense_binaries = build(convolution(64, 3), arch, "triton")
    assert any(dense_binaries[-1].instructions[name] for name in PRODUCTS)
    binaries = [*dense_binaries, build(convolution(64, 3, groups=64), arch, "triton")[-1]]
    assert not any(spills(loop) for binary in binaries for loop in binary.loops)
    assert all(binary.shared_bytes <= SHARED_LIMITS[arch] for binary in binaries)


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_a_short_pointwise_or_depthwise_layer_is_one_launch(arch):
    for case in (convolution(256, 1, dtype=torch.float32), convolution(64, 7, groups=64)):
        [binary] = build(case | {"input": case["input"].mT.contiguous().mT}, arch, "auto")
        assert binary.shared_bytes <= SHARED_LIMITS[arch]


@pytest.mark.parametrize("arch", [arch for arch in SHARED_LIMITS if arch.startswith("sm_")])
@compiles
def test_the_compiler_leaves_rounding_to_tf32_to_the_kernel(arch):
    """If it rounded too, the half unit that `nudge_for_tf32` adds would become a bias."""
    product = build(convolution(256, 1, dtype=torch.float32), arch, "short")[-1]
    assert re.search(r"mma\S*tf32", product.assembly)
    assert not re.search(r"cvt\S*tf32", product.assembly)


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_a_short_upsampling_layer_is_one_launch(arch):
    x, weight, _ = layer(256, 32, 8, 16, torch.bfloat16, transposed=True)
    [binary] = build({"input": x, "weight": weight, "stride": 4}, arch, "auto", "conv_transpose1d")
    assert any(binary.instructions[name] for name in PRODUCTS)
    assert binary.shared_bytes <= SHARED_LIMITS[arch]
