"""Every argument of both prefills means what it means in FLA, on every backend."""

import itertools

import pytest
import torch

from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
    assert_close,
    assert_identical,
    assert_right,
    dense,
    oracle,
    prefill_of,
    raw_case,
    ready_case,
    rows,
    run,
)
from tilewright.bench.workloads import GATES

pytestmark = [pytest.mark.backends("kda"), pytest.mark.both_gates]

RAGGED = [70, 1, 0, 64, 17]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate", GATES)
def test_fused_gates_are_right_on_ragged_batches(backend, gate, dtype):
    case = raw_case(RAGGED, gate=gate, dtype=dtype)
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("gate_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ready_inputs_are_right(backend, gate_dtype):
    case = ready_case(RAGGED)
    case["g"] = case["g"].to(gate_dtype)
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.backends("portable")
def test_float32_is_right(backend, gate):
    case = raw_case([150, 9], gate=gate, dtype=torch.float32)
    assert_right(case, run(case, backend))


def test_float64_stays_float64():
    case = raw_case([150, 9], dtype=torch.float64)
    results = run(case, "auto")
    assert results[1].dtype == torch.float64
    assert_right(case, results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "dims", [(1, 1), (16, 16), (64, 64), (60, 100), (96, 192), (128, 256), (256, 32), (256, 256)], ids=str
)
@pytest.mark.backends("portable")
def test_any_head_size_is_right(backend, dims, dtype):
    case = raw_case([40, 23], gate="bounded_slow", dtype=dtype, dims=dims)
    assert_right(case, run(case, backend))


def test_heads_too_large_for_the_kernels_still_run():
    case = raw_case([20], dims=(320, 512))
    assert_right(case, run(case, "auto"))


@pytest.mark.parametrize("length", [1, 64, 75])
def test_dense_batches_are_right(backend, length):
    case = dense(raw_case([length] * 3))
    assert_right(case, run(case, backend))


def test_the_defaults_are_a_zero_state_and_no_final_one(backend):
    case = {name: dense(ready_case([50, 50]))[name] for name in PER_TOKEN}
    out, state = prefill_of(case)(*case.values(), backend=backend)
    assert state is None
    assert_close(out, oracle(case)[0], 5e-3, head_axis=2)


@pytest.mark.parametrize("contiguous", [True, False])
def test_states_are_key_first_by_default(backend, contiguous):
    case = raw_case([40, 30], gate="bounded_slow")
    state = case["initial_state"].mT
    case |= {"state_v_first": False, "initial_state": state.contiguous() if contiguous else state}
    assert_right(case, run(case, backend))


def test_the_old_name_of_state_v_first_works_and_warns():
    case = raw_case([20])
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        results = run(case | {"state_v_first": False}, "torch", transpose_state_layout=True)
    assert_identical(results, run(case, "torch"))


def test_value_heads_share_query_and_key_heads(backend):
    case = raw_case([70, 20], heads=6, gate="bounded_slow")
    case |= {name: case[name][:, :, :2].contiguous() for name in "qk"}
    assert_right(case, run(case, backend))


def test_negative_eigenvalues_double_beta(backend):
    case = raw_case([100], gate="bounded_slow") | {"allow_neg_eigval": True}
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("scale", [1.0, -0.3, 0.0])
def test_any_scale_is_right(backend, scale):
    case = raw_case([40]) | {"scale": scale}
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("gate", ["softplus", "bounded_fast"])
@pytest.mark.parametrize("missing", [("A_log",), ("dt_bias",), ("A_log", "dt_bias")], ids="+".join)
def test_a_missing_gate_parameter_is_zero(backend, gate, missing):
    case = raw_case([40], gate=gate) | dict.fromkeys(missing)
    assert_right(case, run(case, backend))


def test_gate_parameters_are_ignored_without_the_fused_gate(backend):
    case = ready_case([40])
    ignored = {"A_log": torch.ones(7), "dt_bias": torch.ones(3)}
    ignored |= {"lower_bound": -5.0} if case["g"].ndim == 4 else {}
    assert_identical(run(case | ignored, backend), run(case, backend))


@pytest.mark.per_channel
def test_a_bound_beyond_flas_safe_range_is_right(backend):
    case = raw_case([70], gate="bounded_fast") | {"lower_bound": -40.0}
    assert_right(case, run(case, backend, safe_gate=True))


def test_small_tensors_come_as_models_store_them(backend):
    case = raw_case([40, 9])
    case |= {
        "A_log": torch.nn.Parameter(case["A_log"].bfloat16().view(1, 1, -1, 1)),
        "dt_bias": torch.nn.Parameter(case["dt_bias"].bfloat16().flatten()),
        "beta": case["beta"].float(),
        "initial_state": case["initial_state"].bfloat16(),
        "cu_seqlens": case["cu_seqlens"].int().repeat_interleave(2)[::2],
    }
    with torch.inference_mode():
        assert_right(case, run(case, backend))


def test_mixed_dtypes_give_qs_dtype():
    case = raw_case([40])
    case["v"] = case["v"].float()
    assert_right(case, run(case, "triton"))


def test_hints_change_nothing(backend):
    case = raw_case([70, 9], gate="bounded_slow")
    hints = {
        "disable_recompute": True,
        "use_graph": True,
        "max_num_seqs": 2,
        "chunk_size": 32,
    }
    hints |= {"safe_gate": True} if case["g"].ndim == 4 else {"chunk_indices": torch.zeros(3, 2)}
    hinted = run(case, backend, cu_seqlens_cpu=case["cu_seqlens"].cpu(), batch_invariant=True, **hints)
    assert_identical(hinted, run(case, backend))


def test_autocast_changes_nothing(backend):
    case = raw_case([70])
    with torch.autocast(DEVICE, torch.bfloat16):
        results = run(case, backend)
    assert_identical(results, run(case, backend))


def test_inputs_are_never_written(backend):
    case = raw_case(RAGGED)
    tensors = [x for x in case.values() if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in tensors]
    run(case, backend)
    assert_identical(tensors, before)


def entering_states(case, chunk_size):
    """[1, NT, HV, V, K], by running the reference on every prefix."""
    states = [
        oracle(rows(case, start, stop, case["initial_state"][n : n + 1]))[1]
        for n, (start, end) in enumerate(itertools.pairwise(case["cu_seqlens"].tolist()))
        for stop in range(start, end, chunk_size)
    ]
    return torch.stack(states, dim=1)


@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("chunk_size", [32, 64])
def test_intermediate_states_enter_each_chunk(backend, chunk_size):
    case = raw_case([130, 0, 64, 5], gate="bounded_slow")
    *results, states = run(case, backend, return_intermediate_states=True, chunk_size=chunk_size)
    assert states.dtype == case["k"].dtype
    assert_close(states, entering_states(case, chunk_size), 5e-3, head_axis=1)
    assert_right(case, results)


def test_intermediate_states_of_a_dense_batch_keep_its_axis(backend):
    case = raw_case([70, 70], gate="bounded_slow")
    key_first = dense(case) | {"state_v_first": False, "initial_state": case["initial_state"].mT.contiguous()}
    states = run(key_first, backend, return_intermediate_states=True)[2]
    assert_close(states, entering_states(case, 64).view(2, 2, 2, 128, 128).mT, 5e-3, head_axis=2)


def test_intermediate_states_for_a_graph_have_a_fixed_count(backend):
    case = raw_case([64, 64, 0], gate="bounded_slow")
    states = run(case, backend, return_intermediate_states=True, use_graph=True)[2]
    assert states.shape[:2] == (1, 4)
    assert_close(states[:, :2], entering_states(case, 64), 5e-3, head_axis=1)
    assert not states[:, 2:].any()


def test_intermediate_states_of_one_tiny_state_do_not_overlap():
    case = raw_case([40], heads=1, gate="bounded_slow", dtype=torch.float32, dims=(1, 5))
    case |= {
        "state_v_first": False,
        "initial_state": None,
        "return_intermediate_states": True,
        "chunk_size": 16,
    }
    assert_close(run(case, "triton")[2], run(case, "torch")[2], 1e-4, head_axis=2)
