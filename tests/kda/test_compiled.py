"""KDA's forward kernels compile for each GPU, into the instructions that matter. Needs no GPU."""

import pytest
import torch

triton = pytest.importorskip("triton")

from tests.support import absent_gpu
from tests.support.absent_gpu import compiles
from tests.support.binaries import KIB, PRODUCTS, main_loop, spills
from tests.support.cases import boundaries, decode, dense, per_head, raw_case, ready_case, run
from tilewright.kda.dispatch import DECODE, PER_HEAD_DECODE, PER_HEAD_PREFILL, PREFILL
from tilewright.kda.prefill.hopper.costs import HEAD_PREPARERS, PREPARERS
from tilewright.runtime.device import SHARED_LIMITS

HOPPER_SM_BYTES, CTA_RESERVED_BYTES = 228 * KIB, KIB


def build(case, arch, backend):
    dispatcher = PREFILL if case["g"].ndim == 4 else PER_HEAD_PREFILL
    return absent_gpu.build(dispatcher, lambda: run(case, "auto"), arch, backend)


def served():
    """As a server calls it, with a pool and snapshots."""
    case = raw_case([100], gate="bounded_slow")
    vectors = {"state_indices": boundaries(0), "snapshot_offsets": boundaries(64)}
    vectors["has_initial_state"] = boundaries(1).bool()
    return case | vectors | {"snapshot_states": case["initial_state"].clone()}


def modelled():
    """As transformers calls it, with a convolution's strides."""
    case = dense(ready_case([96])) | {"state_v_first": False, "use_qk_l2norm_in_kernel": True}
    return case | {name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in "qkv"}


CALLS = {
    "fused": lambda: raw_case([100]),
    "fp16": lambda: raw_case([100], dtype=torch.float16),
    "served": lambda: served() | {"snapshot_indices": boundaries(0)},
    "served with a ready beta": lambda: served() | {"use_beta_sigmoid_in_kernel": False},
    "modelled": modelled,
}


@pytest.mark.parametrize(
    "call", [pytest.param(x, marks=[pytest.mark.sample] * (x == "served")) for x in CALLS]
)
@compiles
def test_hopper_uses_wgmma_and_tma_and_keeps_its_state_in_registers(call):
    *copies, _, on_chip, prepare, scan, compose = build(CALLS[call](), "sm_90", "hopper")
    assert len(copies) == (3 if call == "modelled" else 0)
    assert on_chip.shared_bytes <= SHARED_LIMITS["sm_90"]
    assert on_chip.instructions["UTMALDG"] == 3  # each of q, k and v is one box
    assert not on_chip.stale_descriptors
    step = min((x for x in on_chip.loops if x["HGMMA"]), key=lambda x: x.total())
    assert step["WARPGROUP"] < step["HGMMA"]  # serialised, they would have two each
    assert step["R2UR"] < 10
    # Later releases compute thread indices once for all four roles, and spill some of them.
    assert spills(step) <= (0 if triton.__version__.startswith("3.6.") else 0.03 * step.total())

    assert prepare.instructions["HMMA"]
    assert prepare.instructions["LDGSTS"]
    assert PREPARERS * (prepare.shared_bytes + CTA_RESERVED_BYTES) <= HOPPER_SM_BYTES
    assert PREPARERS * 128 * prepare.registers <= 65536
    assert spills(prepare.instructions) <= 0.02 * prepare.instructions.total()  # it is one long loop

    assert scan.shared_bytes <= SHARED_LIMITS["sm_90"]
    assert scan.instructions["UTMALDG"]
    assert scan.instructions["UTMASTG"]
    for step in sorted((x for x in scan.loops if x["HGMMA"]), key=lambda x: x.total())[:2]:  # a warpgroup's
        assert not spills(step)
        assert step["WARPGROUP"] < step["HGMMA"] / 2  # or ptxas has serialised them
        assert step["R2UR"] < 10  # or it computes their descriptors in every thread
    assert not scan.stale_descriptors
    assert compose.instructions["HGMMA"]


@pytest.mark.parametrize(
    "call", ["fused", "fp16", pytest.param("served with a ready beta", marks=pytest.mark.sample)]
)
@compiles
def test_with_a_gate_for_each_head_hopper_scans_on_the_raw_keys(call):
    _, prepare, kernel, _ = build(per_head(CALLS[call]()), "sm_90", "hopper")
    assert HEAD_PREPARERS * (prepare.shared_bytes + CTA_RESERVED_BYTES) <= HOPPER_SM_BYTES
    assert not spills(prepare.instructions)
    assert not prepare.stale_descriptors
    assert kernel.shared_bytes <= SHARED_LIMITS["sm_90"]
    assert kernel.instructions["UTMALDG"]
    assert kernel.instructions["UTMASTG"]
    assert not kernel.stale_descriptors
    steps = (x for x in kernel.loops if x["HGMMA"] > 8)  # the products take 8
    for step in sorted(steps, key=lambda x: x.total())[:2]:
        assert step["WARPGROUP"] < step["HGMMA"]
        assert step["R2UR"] < 10
        assert spills(step) <= 0.02 * step.total()


@pytest.mark.parametrize(
    ("arch", "backend", "product"),
    [
        pytest.param("sm_80", "auto", "HMMA", marks=pytest.mark.sample),
        *((arch, "auto", "HMMA") for arch in ("sm_86", "sm_89", "sm_120")),
        pytest.param("sm_100", "auto", "UTCHMMA", marks=pytest.mark.sample),
        ("sm_103", "auto", "UTCHMMA"),
        ("sm_90", "ampere", "HMMA"),
        ("sm_90", "blackwell", "HGMMA"),
    ],
)
@compiles
def test_the_other_tuned_backends_scan_with_one_kind_of_product_and_no_spills(arch, backend, product):
    prepare, scan = build(served(), arch, backend)
    assert prepare.name == "kda_ampere_blackwell_prepare"
    assert prepare.instructions["LDGSTS"]
    assert 3 * (prepare.shared_bytes + CTA_RESERVED_BYTES) <= SHARED_LIMITS[arch] + CTA_RESERVED_BYTES
    assert spills(prepare.instructions) <= 0.02 * prepare.instructions.total()

    loop = main_loop(scan)
    assert [name for name in PRODUCTS if scan.instructions[name]] == [product]
    assert loop["LDGSTS"]
    assert bool(loop["LDTM"]) == (product == "UTCHMMA")  # its sums are in tensor memory
    assert not spills(loop)
    assert scan.shared_bytes <= SHARED_LIMITS[arch]


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@pytest.mark.parametrize("gated", [dict, per_head])
@compiles
def test_the_portable_kernels_use_tensor_cores_and_fit(arch, gated):
    for binary in build(gated(raw_case([100])), arch, "triton"):
        assert any(binary.instructions[name] for name in PRODUCTS), binary.name
        assert binary.shared_bytes <= SHARED_LIMITS[arch]
        assert not any(map(spills, binary.loops)), binary.name


@pytest.mark.parametrize("arch", ["sm_86", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@compiles
def test_the_widest_heads_fit_the_smallest_shared_memory(arch, dtype):
    for binary in build(ready_case([100], dtype=dtype, dims=(256, 256)), arch, "triton"):
        assert binary.shared_bytes <= SHARED_LIMITS[arch]


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@pytest.mark.parametrize("state_v_first", [False, True])
@compiles
def test_decode_keeps_its_state_in_registers(arch, state_v_first):
    case = dense(raw_case([1, 1])) | {"state_v_first": state_v_first}
    [binary] = absent_gpu.build(DECODE, lambda: decode(case, "auto"), arch)
    assert binary.shared_bytes <= 4 * KIB
    assert not spills(binary.instructions)
    [binary] = absent_gpu.build(PER_HEAD_DECODE, lambda: decode(per_head(case), "auto"), arch)
    assert not spills(binary.instructions)
