"""Every kernel compiles for each GPU that it claims, into the instructions that matter. Needs no GPU."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from cases import boundaries, dense, raw_case, ready_case

offline = pytest.importorskip("offline", reason="needs Triton")

KIB = 1024
SHARED_LIMITS = {
    "sm_80": 163 * KIB,
    "sm_86": 99 * KIB,
    "sm_90": 227 * KIB,
    "sm_100": 227 * KIB,
    "sm_120": 99 * KIB,
    "gfx942": 64 * KIB,
}
"""For one CTA."""
HOPPER_SM_BYTES, CTA_RESERVED_BYTES = 228 * KIB, KIB


@pytest.fixture(scope="module")
def build():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as compiler:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            compiler.submit(int).result()  # starts the process

        def build(case, arch, backend, function="chunk_kda"):
            problem = offline.describe_call(function, case | {"output_final_state": True})
            return compiler.submit(offline.compile_problem, problem, arch, backend).result()

        yield build


def served():
    """As a server calls it, with a pool and snapshots."""
    case = raw_case([100], gate="bounded_slow")
    vectors = {"state_indices": boundaries(0), "snapshot_offsets": boundaries(64)}
    return case | vectors | {"snapshot_states": case["initial_state"].clone()}


def modelled():
    """As transformers calls it, with a convolution's strides."""
    case = dense(ready_case([96])) | {"state_v_first": False, "use_qk_l2norm_in_kernel": True}
    return case | {name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in "qkv"}


CALLS = {
    "fused": lambda: raw_case([100]),
    "fp16": lambda: raw_case([100], dtype=torch.float16),
    "served": served,
    "modelled": modelled,
}


def spills(instructions):
    return instructions["LDL"] + instructions["STL"]


@pytest.mark.parametrize("call", CALLS)
def test_hopper_uses_wgmma_and_tma_and_keeps_its_state_in_registers(build, call):
    prepare, scan = build(CALLS[call](), "sm_90", "hopper")
    assert prepare.instructions["HMMA"]
    assert prepare.instructions["UTMASTG"]
    assert 4 * (prepare.shared_bytes + CTA_RESERVED_BYTES) <= HOPPER_SM_BYTES
    assert 4 * 128 * prepare.registers <= 65536
    assert spills(prepare.instructions) <= 0.02 * prepare.instructions.total()  # it is straight-line code

    assert scan.shared_bytes <= SHARED_LIMITS["sm_90"]
    assert any(loop["UTMALDG"] and loop["UTMASTG"] for loop in scan.loops)
    main_loop = max(scan.loops, key=lambda loop: loop["HGMMA"])
    assert main_loop["HGMMA"] == scan.instructions["HGMMA"] > 0
    assert not spills(main_loop)


@pytest.mark.parametrize("arch", SHARED_LIMITS)
def test_the_portable_kernels_use_tensor_cores_and_fit(build, arch):
    for binary in build(raw_case([100]), arch, "triton"):
        assert any(binary.instructions[name] for name in ("HMMA", "HGMMA", "UTCHMMA", "v_mfma")), binary.name
        assert binary.shared_bytes <= SHARED_LIMITS[arch]
        assert not any(map(spills, binary.loops)), binary.name


@pytest.mark.parametrize("arch", ["sm_86", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_widest_heads_fit_the_smallest_shared_memory(build, arch, dtype):
    for binary in build(ready_case([100], dtype=dtype, dims=(256, 256)), arch, "triton"):
        assert binary.shared_bytes <= SHARED_LIMITS[arch]


@pytest.mark.parametrize("arch", SHARED_LIMITS)
@pytest.mark.parametrize("state_v_first", [False, True])
def test_decode_keeps_its_state_in_registers(build, arch, state_v_first):
    case = dense(raw_case([1, 1])) | {"state_v_first": state_v_first}
    [binary] = build(case, arch, "triton", "fused_recurrent_kda")
    assert binary.shared_bytes <= 4 * KIB
    assert not spills(binary.instructions)


def test_a_process_that_compiles_prints_nothing(tmp_path):
    """Triton 3.9 reports leaks at exit, unless `tilewright.runtime.gluon` prevents them."""
    script = (
        "import cases, offline\n"
        "problem = offline.describe_call('chunk_kda', cases.ready_case([16]))\n"
        "offline.compile_problem(problem, 'sm_90', 'hopper')"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
