"""The kernels of `linear` compile for each GPU, into the instructions that matter. Needs no GPU."""

import re

import pytest

pytest.importorskip("triton")

import tilewright as tw
from tests.support import absent_gpu
from tests.support.absent_gpu import compiles
from tests.support.binaries import FP4_PRODUCTS, PRODUCTS, main_loop, spills
from tests.support.products import FORMATS, make_weight, normal
from tests.support.signals import residual_snake
from tilewright.gemm.dispatch import LINEAR
from tilewright.runtime.device import SHARED_LIMITS


def build(case, arch, backend):
    return absent_gpu.build(LINEAR, lambda: tw.linear(**case), arch, backend)


def layer(m, format):
    bound = residual_snake.bind(skip=normal(m, 256), alpha=normal(256))
    return {
        "x": normal(m, 1024),
        "weight": make_weight(256, 1024, format),
        "bias": normal(256),
        "epilogue": bound,
    }


@pytest.mark.parametrize(
    ("m", "format"),
    [
        *(pytest.param(m, "mxfp4", marks=pytest.mark.sample) for m in (16, 64, 128, 20_000)),
        *((m, x) for m in (16, 20_000) for x in FORMATS if x != "mxfp4"),
    ],
)
@compiles
def test_hoppers_product_overlaps_its_wgmmas_and_spills_nothing_between_them(m, format):
    [product] = [x for x in build(layer(m, format), "sm_90", "hopper") if x.name == "linear_hopper"]
    assert product.instructions["UTMALDG"]
    assert product.shared_bytes <= SHARED_LIMITS["sm_90"]
    loop = main_loop(product)
    assert not spills(loop)
    assert not product.stale_descriptors
    assert loop["WARPGROUP"] < 2 * loop["HGMMA"]  # serialised, each would have a fence and a wait


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@pytest.mark.parametrize(("m", "format"), [(16, "int4"), (200, "mxfp4")])
@compiles
def test_the_portable_product_uses_tensor_cores_and_fits(arch, m, format):
    product = build(layer(m, format), arch, "triton")[0]
    assert any(product.instructions[name] for name in PRODUCTS)
    assert product.shared_bytes <= SHARED_LIMITS[arch]
    assert not any(map(spills, product.loops))


@pytest.mark.parametrize(("arch", "instruction"), FP4_PRODUCTS.items())
@compiles
def test_two_mxfp4_operands_use_native_instructions(arch, instruction):
    case = {"x": make_weight(200, 1024, "mxfp4"), "weight": make_weight(256, 1024, "mxfp4")}
    product = build(case, arch, "triton")[0]
    assert re.search(instruction, product.assembly)
    assert product.shared_bytes <= SHARED_LIMITS[arch]
