"""Decode computes the same recurrence as prefill."""

import pytest
import torch

import tilewright as tw
from tests.support.cases import (
    PER_TOKEN,
    assert_identical,
    assert_right,
    boundaries,
    decode,
    dense,
    raw_case,
    ready_case,
    rows,
    run,
)
from tilewright.bench.workloads import GATES

pytestmark = [pytest.mark.sample, pytest.mark.backends("portable"), pytest.mark.both_gates]


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("gate", GATES)
def test_a_few_tokens_a_sequence_are_right(backend, gate, dtype):
    case = raw_case([1, 4, 0, 2], gate=gate, dtype=dtype)
    assert_right(case, decode(case, backend))


@pytest.mark.parametrize("dims", [(128, 128), (1, 1), (60, 100), (256, 256)], ids=str)
def test_one_token_with_key_first_states_is_right(backend, dims):
    case = dense(ready_case([1] * 3, dims=dims, dtype=torch.float32))
    case |= {"state_v_first": False, "initial_state": case["initial_state"].mT.contiguous()}
    assert_right(case, decode(case, backend))


def test_grouped_heads_and_negative_eigenvalues_are_right(backend):
    case = raw_case([3, 1], heads=4) | {"allow_neg_eigval": True, "scale": -0.5}
    case |= {key: case[key][:, :, ::2] for key in "qk"}
    assert_right(case, decode(case, backend))


@pytest.mark.per_channel
def test_the_sixth_positional_argument_is_a_log(backend):
    case = dense(raw_case([2], dtype=torch.float32)) | {"initial_state": None}
    fused = dict.fromkeys(
        ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
    )
    positional = [case[key] for key in (*PER_TOKEN, "A_log", "dt_bias")]
    out, state = tw.fused_recurrent_kda(*positional, **fused, backend=backend)
    assert state is None
    assert torch.equal(out, decode(case, backend)[0])


def test_gated_deltanet_without_a_gate_or_beta_is_the_plain_delta_rule(backend):
    case = dense(ready_case([3, 3], dtype=torch.float32))
    plain = case | {"g": torch.zeros_like(case["beta"]), "beta": torch.ones_like(case["beta"])}
    options = {name: case[name] for name in ("initial_state", "state_v_first")}
    tokens = [case[name] for name in "qkv"]
    assert_right(
        plain,
        tw.fused_recurrent_gated_delta_rule(*tokens, **options, output_final_state=True, backend=backend),
    )


def test_decode_continues_a_prefill(backend):
    case = raw_case([45], gate="bounded_slow")
    out, state = run(rows(case, 0, 40, case["initial_state"]), "auto")
    outs = [out]
    for token in range(40, 45):
        out, state = decode(rows(case, token, token + 1, state), backend)
        outs.append(out)
    assert_right(case, (torch.cat(outs, dim=1), state))


def test_padded_rows_are_unread_and_their_output_is_zero(backend):
    case = raw_case([2, 38]) | {"cu_seqlens": boundaries(1, 2, 5)}
    want = decode(case, backend)
    assert_right(case, want)
    for key in PER_TOKEN:
        case[key][:, 5:] = case[key][:, :1] = torch.nan
    assert_identical(decode(case, backend), want)


@pytest.mark.parametrize("key", PER_TOKEN)
def test_nan_in_an_input_shows_in_the_output(backend, key):
    case = raw_case([3])
    case[key][0, 1, 1].view(-1)[0] = torch.nan
    out, _ = decode(case, backend)
    assert out[0, 1, 1].isnan().any()
    assert out[0, 0].isfinite().all()
