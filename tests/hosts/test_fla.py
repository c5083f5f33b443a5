"""Tilewright as FLA's backend, through FLA's own entry points."""

import inspect
import logging
import os
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.support.cases import (
    DEVICE,
    assert_identical,
    boundaries,
    decode,
    dense,
    per_head,
    raw_case,
    ready_case,
    run,
)
from tilewright.bench.workloads import errors
from tilewright.integrations.fla import register
from tilewright.kda.reference import recurrent_kda
from tilewright.runtime.device import Device
from tilewright.runtime.log import announce

pytestmark = pytest.mark.fla

kda = pytest.importorskip("fla.ops.kda")
gdn = pytest.importorskip("fla.ops.gated_delta_rule")


@pytest.fixture(autouse=True)
def registered(caplog):
    os.environ.pop("FLA_TILEWRIGHT", None)
    register()
    announce.cache_clear()
    caplog.set_level(logging.INFO, "tilewright")
    yield
    os.environ["FLA_TILEWRIGHT"] = "0"  # FLA cannot unregister, and other tests compare with its own kernels


@pytest.fixture
def own_prefill():
    """Stands in for FLA's kernels, which take minutes to tune."""
    with mock.patch("fla.ops.kda.chunk.ChunkKDAFunction") as function:
        yield function.apply


@pytest.fixture
def own_decode():
    with mock.patch("fla.ops.kda.fused_recurrent.fused_recurrent_kda_fwd_kernel") as kernel:
        yield kernel.__getitem__


@pytest.mark.parametrize("make", [raw_case, ready_case])
def test_prefill_runs_on_tilewright(make, caplog):
    case = make([70, 30])
    assert_identical(kda.chunk_kda(**case, output_final_state=True), run(case, "auto"))
    assert "FLA's chunk_kda runs on Tilewright" in caplog.text


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
def test_gated_deltanets_functions_have_flas_parameters_in_its_order(name):
    signatures = (inspect.signature(getattr(module, name)).parameters.values() for module in (tw, gdn))
    ours, theirs = ([x.name for x in found if x.kind is x.POSITIONAL_OR_KEYWORD] for found in signatures)
    assert ours == theirs


@pytest.fixture
def own_gated_prefill():
    with mock.patch("fla.ops.gated_delta_rule.chunk.ChunkGatedDeltaRuleFunction") as function:
        yield function.apply


def on(arch):
    """Makes the backend decide as it would on that GPU."""
    return mock.patch(
        "tilewright.integrations.fla.describe_device", return_value=Device("absent", arch, "3.6.0")
    )


def test_gated_deltanets_prefill_and_its_gradients_run_on_tilewright(caplog):
    case = per_head(raw_case([70, 30]))
    leaf = case["g"].requires_grad_()
    with on("sm_90"):
        got, want = gdn.chunk_gated_delta_rule(**case, output_final_state=True, stray=1), run(case, "auto")
    assert_identical(got, want)
    assert_identical(*(torch.autograd.grad(x[0].sum(), leaf) for x in (got, want)))
    assert "FLA's chunk_gated_delta_rule runs on Tilewright" in caplog.text


@pytest.mark.parametrize(
    ("arch", "options", "context"),
    [
        ("sm_90", {}, True),
        ("sm_90", {"dims": (96, 192)}, False),
        ("sm_90", {"dtype": torch.float32}, False),
        ("sm_100", {}, False),
    ],
    ids=str,
)
def test_fla_serves_gated_deltanet_where_no_gain_is_known(arch, options, context, own_gated_prefill):
    case = per_head(raw_case([70], **options)) | {"initial_state": None}
    with on(arch):
        got = gdn.chunk_gated_delta_rule(
            **case, cp_context=mock.Mock(cu_seqlens=boundaries(0, 70)) if context else None
        )
    assert got is own_gated_prefill.return_value


def test_positional_arguments_aliases_and_stray_keywords_mean_what_they_mean_to_fla():
    case = dense(ready_case([40]))
    tensors = [case[name] for name in ("q", "k", "v", "g", "beta")]
    strays = {"cu_seq_lens_q": boundaries(0, 40), "state_indices": boundaries(-1)}
    with pytest.warns(DeprecationWarning, match="transpose_state_layout"):
        got = kda.chunk_kda(*tensors, 0.5, case["initial_state"], True, transpose_state_layout=True, **strays)
    assert_identical(got, run(case, "auto", scale=0.5))


@pytest.mark.parametrize("state_v_first", [False, True])
def test_decode_runs_on_tilewright(state_v_first, caplog):
    case = dense(raw_case([2, 2, 2])) | {"state_v_first": state_v_first}
    assert_identical(kda.fused_recurrent_kda(**case, output_final_state=True), decode(case, "auto"))
    assert "FLA's fused_recurrent_kda runs on Tilewright" in caplog.text


@pytest.mark.parametrize("name", ["q", "A_log"])
def test_gradients_come_from_tilewright(name, own_prefill):
    case = raw_case([70])
    leaf = case[name].requires_grad_()
    outs = kda.chunk_kda(**case)[0], run(case, "auto")[0]
    assert_identical(*(torch.autograd.grad(out.sum(), leaf) for out in outs))
    assert not own_prefill.called


def test_fla_serves_context_parallelism_and_wide_heads(own_prefill):
    context = mock.Mock(cu_seqlens=boundaries(0, 70))
    kda.chunk_kda(**raw_case([70]) | {"initial_state": None}, cp_context=context)
    kda.chunk_kda(**raw_case([70], dims=(64, 512)))
    assert own_prefill.call_count == 2


def test_fla_serves_a_beta_for_each_channel_and_states_updated_in_place(own_decode):
    case = dense(raw_case([1, 1]))
    kda.fused_recurrent_kda(**case | {"beta": torch.rand(2, 1, 2, 128, device=DEVICE)})
    kda.fused_recurrent.fused_recurrent_kda_fwd(**case, ssm_state_indices=boundaries(1, 0))
    assert own_decode.call_count == 2


@pytest.mark.parametrize(("theirs", "ours"), [(kda.chunk_kda, run), (kda.fused_recurrent_kda, decode)])
def test_an_a_log_with_spare_entries_is_read_as_fla_reads_it(theirs, ours):
    case = raw_case([3], heads=3, gate="bounded_slow")
    padded = torch.cat([case["A_log"], case["A_log"].new_full((1,), torch.nan)])
    assert_identical(theirs(**case | {"A_log": padded}, output_final_state=True), ours(case, "auto"))


def test_a_call_that_only_fla_accepts_goes_back_to_fla(own_prefill, own_decode, caplog):
    case = raw_case([3])
    odd = case | {"dt_bias": case["dt_bias"].repeat(2, 1)}
    assert kda.chunk_kda(**odd) is own_prefill.return_value
    kda.fused_recurrent_kda(**odd)
    assert own_decode.call_count == 1
    assert "runs on FLA's own kernels, since Tilewright says that dt_bias must have shape" in caplog.text
    assert_identical(kda.chunk_kda(**case, output_final_state=True), run(case, "auto"))


def test_the_environment_switches_the_backend_off(own_prefill):
    os.environ["FLA_TILEWRIGHT"] = "0"
    assert kda.chunk_kda(**raw_case([70])) is own_prefill.return_value


@pytest.mark.gpu
@pytest.mark.parametrize("key", [torch.eye(128)[0], torch.linspace(-1, 2, 128)], ids=["one_hot", "dense"])
def test_a_repeated_key_with_beta_near_two_is_no_worse_than_on_flas_kernels(key):
    case = raw_case([4096], heads=32) | {"allow_neg_eigval": True}
    case["q"][:] = case["k"][:] = key
    case["g"].fill_(-1e4), case["beta"].fill_(5.3)  # no decay, and a beta of 1.99
    want, ours = recurrent_kda(**case), run(case, "auto")
    os.environ["FLA_TILEWRIGHT"] = "0"
    theirs = kda.chunk_kda(**case, output_final_state=True)
    output_errors, state_errors = zip(errors(ours, want).values(), errors(theirs, want).values(), strict=True)
    assert output_errors[0] <= output_errors[1]
    assert state_errors[0] <= state_errors[1]
