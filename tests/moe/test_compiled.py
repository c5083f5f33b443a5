"""The kernels of `moe` compile for each GPU, into the instructions that matter. Needs no GPU."""

import re

import pytest

pytest.importorskip("triton")

import tilewright as tw
from tests.support import absent_gpu
from tests.support.absent_gpu import compiles
from tests.support.binaries import FP4_PRODUCTS, PRODUCTS, spills
from tests.support.experts import moe_case, routed
from tilewright.moe.dispatch import MOE
from tilewright.runtime.device import SHARED_LIMITS


def products(case, arch, backend):
    binaries = absent_gpu.build(MOE, lambda: tw.moe(**case), arch, backend)
    assert all(x.shared_bytes <= SHARED_LIMITS[arch] for x in binaries)
    return [x for x in binaries if x.name in ("moe_hopper", "moe_portable")]


def layer(tokens, format):
    return moe_case(routed(tokens, 2, 0, 4), 4, (576, 512), format)


@pytest.mark.parametrize(
    ("tokens", "format"),
    [pytest.param(1, "mxfp4", marks=pytest.mark.sample), (40, "int4:32"), (300, "plain"), (600, "mxfp4")],
)
@compiles
def test_hoppers_products_overlap_their_wgmmas_and_spill_nothing_between_them(tokens, format):
    for product in products(layer(tokens, format), "sm_90", "hopper"):
        assert product.instructions["UTMALDG"]
        assert not product.stale_descriptors
        loops = [x for x in product.loops if x["HGMMA"] and not x["STG"]]
        assert loops
        for loop in loops:
            assert not spills(loop)
            assert loop["WARPGROUP"] < 2 * loop["HGMMA"]  # serialised, each would have a fence and a wait


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@compiles
def test_the_portable_products_use_tensor_cores(arch):
    first, second = products(layer(16, "mxfp4"), arch, "triton")
    assert all(any(x.instructions[name] for name in PRODUCTS) for x in (first, second))


@pytest.mark.parametrize(("arch", "instruction"), FP4_PRODUCTS.items())
@compiles
def test_mxfp4_activations_use_native_instructions(arch, instruction):
    case = layer(200, "mxfp4")
    first, _ = products(case | {"x": tw.quantize(case["x"], "mxfp4")}, arch, "triton")
    assert re.search(instruction, first.assembly)
