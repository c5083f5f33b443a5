"""The backward kernels compile to the right instructions, and their scratch is bounded. Needs no GPU."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support import absent_gpu
from tests.support.binaries import PRODUCTS, spills
from tests.support.cases import dense, per_head, raw_case, ready_case
from tilewright.kda.backward import dispatch
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.kda.trial import FUSED
from tilewright.runtime.device import SHARED_LIMITS


def backward_of(case):
    inputs = KdaInputs(*map(case.get, KdaInputs._fields))
    options = KdaOptions(output_final_state=True, **{name: bool(case.get(name)) for name in FUSED})
    return lambda: dispatch.run(inputs, options, "auto", inputs.v, inputs.initial_state, state_only=False)


def build(case, arch, backend="triton"):
    dispatcher = dispatch.PER_HEAD_BACKWARD if case["g"].ndim == 3 else dispatch.BACKWARD
    return absent_gpu.build(dispatcher, backward_of(case), arch, backend)


TUNED_CALLS = {
    "fused": lambda: raw_case([100]),
    "ready": lambda: dense(ready_case([100])),
    "per_head": lambda: per_head(raw_case([100])),
    "per_head_overshooting": lambda: per_head(raw_case([100])) | {"use_beta_sigmoid_in_kernel": False},
}


@pytest.mark.sample
@pytest.mark.parametrize("call", TUNED_CALLS)
@absent_gpu.compiles
def test_the_hopper_kernels_fit_overlap_their_products_and_hardly_spill(call):
    prepare, forwards, reverse, keys = binaries = build(TUNED_CALLS[call](), "sm_90", "auto")
    assert all(binary.name.startswith("kda_hopper_backward") for binary in binaries)
    assert max(binary.shared_bytes for binary in binaries) <= SHARED_LIMITS["sm_90"]
    assert not any(binary.stale_descriptors for binary in binaries)
    assert not any(binary.instructions["ATOMG"] + binary.instructions["RED"] for binary in binaries)
    assert not any(spills(binary.instructions) for binary in (prepare, forwards, reverse))
    assert keys.instructions["STL"] <= 48  # reloads queue behind TMA's: 110 made it half as slow again
    for binary in (forwards, reverse, keys):  # serialised wgmmas would each have two of these
        assert binary.instructions["WARPGROUP"] < binary.instructions["HGMMA"], binary.name


@absent_gpu.compiles
def test_on_hopper_the_portable_scans_and_keys_use_wgmma_and_spill_nothing_in_their_inner_loops():
    prepare, states, d_states, values, keys = binaries = build(raw_case([100]), "sm_90")
    assert prepare.instructions["HMMA"]
    assert values.instructions["HMMA"]
    for binary in (states, d_states, keys):
        assert binary.instructions["LDGSTS"], binary.name
        innermost = min((loop for loop in binary.loops if loop["HGMMA"]), key=lambda loop: loop.total())
        assert not innermost["LDL"] + innermost["STL"], binary.name
    assert not any(binary.stale_descriptors for binary in binaries)
    assert not any(binary.instructions["ATOMG"] + binary.instructions["RED"] for binary in binaries)
    assert states.shared_bytes + d_states.shared_bytes <= 226 << 10  # they run side by side


@pytest.mark.parametrize("arch", [arch for arch in SHARED_LIMITS if arch != "sm_90"])
@absent_gpu.compiles
def test_elsewhere_the_kernels_use_tensor_cores_and_fit(arch):
    """Full heads take long to compile, so they go to the GPUs with the least shared memory."""
    dim = 128 if arch in ("sm_86", "gfx942") else 32
    for binary in build(raw_case([100], dims=(dim, dim)), arch):
        assert any(binary.instructions[name] for name in PRODUCTS), binary.name
        assert binary.shared_bytes <= SHARED_LIMITS[arch], binary.name


@pytest.mark.parametrize(
    ("arch", "dims", "dtype"),
    [
        ("sm_90", (128, 128), torch.bfloat16),
        ("sm_90", (64, 64), torch.bfloat16),
        ("sm_86", (256, 32), torch.bfloat16),
        ("gfx942", (256, 32), torch.float32),
    ],
    ids=str,
)
@absent_gpu.compiles
def test_with_a_gate_for_each_head_the_kernels_use_tensor_cores_and_fit(arch, dims, dtype):
    for binary in build(per_head(raw_case([100], dims=dims, dtype=dtype)), arch):
        assert any(binary.instructions[name] for name in PRODUCTS), binary.name
        assert binary.shared_bytes <= SHARED_LIMITS[arch], binary.name
        assert not binary.stale_descriptors


@pytest.mark.parametrize(
    ("heads", "tokens"), [(32, 8192), (96, 8192), (32, 32768), (32, 1 << 20), (4, 1 << 20)]
)
@pytest.mark.parametrize(("backend", "token_bytes"), [("hopper", 2288), ("triton", 3680)])
def test_scratch_is_a_gibibyte_or_else_that_of_eight_heads(heads, tokens, backend, token_bytes):
    x = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16).expand(1, tokens, heads, 128)
    call = backward_of({"q": x, "k": x, "v": x, "g": x, "beta": x[..., 0]})
    plan = absent_gpu.select(dispatch.BACKWARD, call, "sm_90", backend).plan
    assert plan.workspace.scratch_bytes <= max(1 << 30, 8 * tokens * token_bytes)
