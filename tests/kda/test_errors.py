"""A wrong argument raises an error that names it."""

import pytest
import torch

import tilewright as tw
from tests.support.cases import DEVICE, boundaries, decode, dense, per_head, raw_case, run


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"g": zeros(1, 20, 2)},
            ValueError,
            r"g must have shape \[B, T, HV, K\], got \[1, 20, 2\]. .* call chunk_gated_delta_rule",
        ),
        ({"g": zeros(1, 19, 2, 128)}, ValueError, "g must have shape"),
        ({"q": zeros(20, 2, 128)}, ValueError, "q must have shape"),
        ({"k": zeros(1, 20, 2, 64)}, ValueError, "k must have shape"),
        ({"v": zeros(1, 21, 2, 128)}, ValueError, "v must have shape"),
        ({"v": zeros(1, 20, 3, 128)}, ValueError, "v must have a multiple of q's 2 heads, got 3"),
        ({"beta": zeros(1, 20, 2, 1)}, ValueError, "beta must have shape"),
        ({"dt_bias": zeros(2)}, ValueError, r"dt_bias must have shape \[HV \* K\] = \[256\]"),
        ({"dt_bias": zeros(128, 2)}, ValueError, "dt_bias must have shape"),
        ({"A_log": zeros(2, 128)}, ValueError, "A_log must have shape"),
        ({"initial_state": zeros(1, 2, 128, 128)}, ValueError, r"initial_state .* = \[2, 2, 128, 128\]"),
        ({"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must have one of the dtypes"),
        ({"cu_seqlens": zeros(1, 3, dtype=torch.int32)}, ValueError, "cu_seqlens must have shape"),
        ({"cu_seqlens": [0, 10, 20]}, TypeError, "cu_seqlens must be a torch.Tensor, got list"),
        ({"v": zeros(1, 20, 2, 128, dtype=torch.int8)}, TypeError, "v must have one of the dtypes"),
        ({"beta": None}, TypeError, "beta must be a torch.Tensor"),
        ({"A_log": torch.zeros(2, device="meta")}, ValueError, "A_log must be on q's device"),
        ({"state_indices": boundaries(0)}, ValueError, r"state_indices must have shape \[N\] = \[2\]"),
        ({"state_indices": zeros(2)}, TypeError, "state_indices must have one of the dtypes"),
        ({"state_indices": boundaries(0, 1), "initial_state": None}, ValueError, "needs initial_state"),
        ({"state_indices": boundaries(0, 1), "initial_state": zeros(9, 2, 128)}, ValueError, "slots"),
        (
            {"state_indices": boundaries(0, 1), "initial_state": zeros(2, 128, 128).expand(9, -1, -1, -1)},
            ValueError,
            "initial_state is written, so it cannot be an expanded view",
        ),
        ({"has_initial_state": boundaries(1, 1, 1)}, ValueError, "has_initial_state must have shape"),
        ({"snapshot_offsets": boundaries(0, 0)}, ValueError, "go together"),
        ({"snapshot_indices": boundaries(0, 0)}, ValueError, "snapshot_indices needs snapshot_offsets"),
        (
            {"snapshot_offsets": boundaries(0, 0), "snapshot_states": zeros(1, 2, 128, 128)},
            ValueError,
            "snapshot_states must have shape",
        ),
        ({"out": zeros(1, 21, 2, 128)}, ValueError, "out must have shape"),
        ({"out": zeros(1, 20, 2, 128).half()}, TypeError, "out must have the output's dtype, torch.bfloat16"),
        ({"lower_bound": 5.0}, ValueError, "lower_bound"),
        ({"lower_bound": float("nan")}, ValueError, "lower_bound"),
        ({"safe_gate": True}, ValueError, "safe_gate .* needs a lower_bound"),
        ({"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, ValueError, "allow_neg_eigval"),
        ({"chunk_size": 20}, ValueError, "chunk_size"),
        ({"transpose_state_layout": True}, ValueError, "not both"),
        ({"use_qk_l2_norm_in_kernel": True}, TypeError, "use_qk_l2_norm_in_kernel"),
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        (
            {"return_intermediate_states": True, "cu_seqlens_cpu": torch.tensor([0, 20])},
            ValueError,
            "cu_seqlens_cpu",
        ),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        tw.chunk_kda(**raw_case([10, 10]) | change)


@pytest.mark.parametrize("function", [tw.chunk_gated_delta_rule, tw.fused_recurrent_gated_delta_rule])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": zeros(1, 20, 2, 128)}, ValueError, r"g must have shape \[B, T, HV\], .* call \w+_kda"),
        ({"g": zeros(1, 19, 2)}, ValueError, r"g must have shape \[B, T, HV\] = \[1, 20, 2\]"),
        ({"g": [0.0]}, TypeError, "g must be a torch.Tensor"),
        ({"beta": zeros(1, 20, 2, 128)}, ValueError, "beta must have shape"),
        ({"dt_bias": zeros(2, 128)}, ValueError, r"dt_bias must have shape \[HV\] = \[2\]"),
        ({"lower_bound": -5.0}, TypeError, "lower_bound"),
        ({"head_first": True}, TypeError, "head_first"),
    ],
)
def test_a_wrong_argument_of_gated_deltanet_is_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**per_head(raw_case([10, 10])) | change)


@pytest.mark.parametrize("name", ["gk", "gv"])
def test_gated_deltanets_decode_refuses_a_gate_for_each_channel(name):
    with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
        decode(per_head(raw_case([1])) | {name: zeros(1, 1, 2, 128)}, "auto")


@pytest.mark.parametrize("call", [run, decode])
def test_a_pool_needs_its_layout_spelt_out(call):
    case = raw_case([10, 10])
    del case["state_v_first"]
    with pytest.raises(ValueError, match="state_indices needs state_v_first"):
        call(case, "auto", state_indices=boundaries(0, 1))


def test_cu_seqlens_needs_a_batch_of_one():
    with pytest.raises(ValueError, match="batch of 1, got a batch of 2"):
        run(dense(raw_case([10, 10])) | {"cu_seqlens": boundaries(0, 5, 10)}, "auto")


def test_only_a_packed_batch_may_pad_its_gates():
    with pytest.raises(ValueError, match="g must have shape"):
        run(dense(raw_case([10])) | {"g": zeros(1, 12, 2, 128)}, "auto")


@pytest.mark.parametrize("values", [(0, 15, 10), (0, 10, 21), (-1, 10, 20)], ids=str)
def test_boundaries_that_the_host_reads_are_checked(values):
    with pytest.raises(ValueError, match="cu_seqlens must never decrease and must lie between 0 and T = 20"):
        run(raw_case([10, 10]) | {"cu_seqlens": boundaries(*values)}, "torch")


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"backend must be one of .*'triton', 'torch'.*got 'cuda'"):
        run(raw_case([10]), "cuda")


def test_a_named_backend_that_declines_says_why():
    with pytest.raises(ValueError, match="'triton' cannot take this call: needs K and V up to 256"):
        run(raw_case([10], dims=(512, 16)), "triton")
