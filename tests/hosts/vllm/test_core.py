"""The whole core of a prefill, its warm-up and its graphs, inside vLLM's own layers."""

import copy
import dataclasses
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.hosts.vllm.engine import (
    MODULES,
    NEEDS_VLLM,
    SLOTS,
    assert_as_stock,
    build,
    ints,
    mixed_batch,
    serve,
    serve_stock,
    speculative_batch,
    start,
    step,
)
from tests.support.absent_gpu import binaries_needed
from tests.support.cases import assert_close, assert_identical
from tilewright.integrations.vllm import core

pytestmark = NEEDS_VLLM
CONVOLUTION = "vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_fwd_kernel"


@pytest.fixture
def convolution(monkeypatch):
    monkeypatch.setattr(core, "causal_conv1d", spy := mock.Mock(wraps=core.causal_conv1d))
    return spy


def prompts(*lengths, slots=None, resumed=False, checkpoints=None):
    """Prompts in slots 1, 2 and so on. `checkpoints` holds their offsets, and then their slots."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    starts = ints(0, *lengths).cumsum(0, dtype=torch.int32)
    nums_dict, batch_ptr, chunk_offsets = compute_causal_conv1d_metadata(starts, device=starts.device)
    resumes, blocks = torch.full([len(lengths)], resumed), ints(*(slots or range(1, len(lengths) + 1)))
    return dataclasses.replace(
        mixed_batch(),
        num_prefills=len(lengths),
        num_prefill_tokens=sum(lengths),
        num_decodes=0,
        num_decode_tokens=0,
        num_actual_tokens=sum(lengths),
        has_initial_state=resumes,
        non_spec_query_start_loc=starts,
        non_spec_state_indices_tensor=blocks,
        checkpoint=checkpoints and MambaPrefillCheckpointMetadata(*(ints(*x) for x in checkpoints)),
        prefill_has_initial_state=resumes,
        prefill_query_start_loc=starts,
        prefill_state_indices=blocks,
        nums_dict=nums_dict,
        batch_ptr=batch_ptr,
        token_chunk_offset_ptr=chunk_offsets,
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in MODULES),
        ("kimi_k3", {"state_dtype": "bfloat16", "drafts": 2}),
        ("qwen", {"linear_allow_neg_eigval": True}),
    ],
    ids=str,
)
def test_a_core_gives_the_stock_output_pools_and_checkpoint(
    model, options, load_plugins, server_log, convolution
):
    options = {"state_dtype": "auto"} | options
    want = serve_stock(model, mixed_batch, **options)
    load_plugins("force")
    assert_as_stock(serve(model, mixed_batch, **options), want)
    assert convolution.call_args.args[0].shape[1] == mixed_batch().num_actual_tokens
    assert "prefill runs on Tilewright" in server_log.text
    assert "is set, but" not in server_log.text
    assert "warm-up failed" not in server_log.text


@pytest.mark.parametrize("activation", ["swish", None])
def test_qwens_convolution_has_the_activation_of_its_config(activation, load_plugins, convolution):
    load_plugins("force")
    serve("qwen", mixed_batch, hidden_act=activation)
    assert convolution.call_args.kwargs["activation"] == activation


def test_the_convolutions_pool_may_be_stored_the_other_way_round(load_plugins, monkeypatch):
    out, windows, states = serve_stock("kimi_linear", mixed_batch, state_dtype="auto")
    load_plugins("force")
    with build("kimi_linear") as layer:
        start(layer)
        layer.kv_cache = (layer.kv_cache[0].mT.contiguous(), layer.kv_cache[1])
        monkeypatch.setattr(
            "vllm.model_executor.layers.mamba.mamba_utils.is_conv_state_dim_first", lambda: True
        )
        got = step(layer, mixed_batch(), len(out) + 6)[: len(out)]
    assert_as_stock((got, layer.kv_cache[0].mT, layer.kv_cache[1]), (out, windows, states))


@pytest.mark.parametrize("model", MODULES)
def test_a_prefill_neither_gathers_nor_scatters_nor_runs_the_hosts_convolution(
    model, load_plugins, monkeypatch
):
    load_plugins("force")
    with build(model) as layer:
        start(layer)
        for name in ("gather_initial_states", "scatter_states", "causal_conv1d_fn"):
            monkeypatch.setattr(
                sys.modules[MODULES[model]], name, mock.Mock(side_effect=AssertionError(name))
            )
        assert step(layer, mixed_batch()).isfinite().all()


@pytest.mark.parametrize("cores", [False, True])
@pytest.mark.parametrize("model", ["kimi_linear", "qwen"])
def test_a_checkpoint_may_fall_on_any_multiple_of_16(model, cores, load_plugins):
    load_plugins("force", cores)
    with build(model) as layer:
        assert layer.get_cache_checkpoint_alignment() == 16
        start(layer)
        step(layer, prompts(21, checkpoints=([16], [5])), rows=21)
        step(layer, prompts(16, slots=[2]), rows=21)
    windows, states = layer.kv_cache
    assert torch.equal(windows[5], windows[2])
    assert_close(states[5], states[2], 1e-3, head_axis=0)


def test_the_null_block_is_padding(load_plugins):
    load_plugins("force")
    with build("kimi_linear") as layer:
        start(layer)
        before = [pool.clone() for pool in layer.kv_cache]
        out = step(layer, prompts(9, 4, 0, slots=[0, 0, 0]))
    assert_identical(layer.kv_cache, before)
    assert (out == 0).all()


def test_a_copy_of_the_metadata_for_another_cache_group_uses_its_own_blocks(load_plugins):
    load_plugins("force")
    with build("kimi_linear") as layer:
        start(layer)
        step(layer, batch := prompts(9, slots=[2]))
        (other := copy.copy(batch)).non_spec_state_indices_tensor = ints(6)
        step(layer, other)
    assert all(torch.equal(pool[2], pool[6]) for pool in layer.kv_cache)


def decodes():
    return dataclasses.replace(
        prompts(1, 1, resumed=True), num_prefills=0, num_prefill_tokens=0, num_decodes=2
    )


@pytest.mark.parametrize("batch", [decodes, speculative_batch])
def test_decodes_and_speculation_stay_in_the_layers_own_code(batch, load_plugins, convolution):
    want = serve_stock("kimi_k3", batch, state_dtype="bfloat16")
    load_plugins("force")
    got = serve("kimi_k3", batch, state_dtype="bfloat16")
    assert_as_stock(got, want)
    assert {call.args[0].shape[1] for call in convolution.call_args_list} == {20}  # the warm-up alone


def test_a_piecewise_graph_breaks_at_the_core_and_chooses_anew_on_each_replay(
    load_plugins, convolution, monkeypatch
):
    from vllm.compilation import breakable_cudagraph as graphs
    from vllm.forward_context import ForwardContext, override_forward_context

    load_plugins("force")
    with build("kimi_linear") as layer:
        start(layer)
        convolution.reset_mock()
        capture = SimpleNamespace(_capturing=True, add_eager=mock.Mock())
        monkeypatch.setattr(graphs, "weak_ref_tensor", lambda x: x)  # it is in vLLM's binary
        with mock.patch.object(graphs.BreakableCUDAGraphCapture, "current", return_value=capture):
            step(layer, decodes(), rows=9)
        (replay,) = capture.add_eager.call_args.args
        with (
            override_forward_context(ForwardContext({}, {layer.prefix: prompts(9)}, {})),
            torch.inference_mode(),
        ):
            replay()
    assert convolution.call_count == 1


@pytest.mark.parametrize("cores", [False, True])
@pytest.mark.parametrize("model", MODULES)
def test_the_warm_up_needs_every_binary_that_a_batch_can(model, cores, load_plugins, monkeypatch):
    """In the models' own dtype and head size. Only layouts count, so vLLM's kernels are skipped."""
    monkeypatch.setattr(CONVOLUTION, mock.MagicMock())
    monkeypatch.setattr(
        "vllm.model_executor.layers.mamba.checkpoint.store_cache_checkpoints_kernel", mock.MagicMock()
    )
    load_plugins(cores=cores)
    with build(model, torch.bfloat16, 128, heads=8) as layer:
        with binaries_needed("sm_90") as warm:
            start(layer)
        with binaries_needed("sm_90") as served:
            for batch in (
                mixed_batch(),
                prompts(1),
                prompts(33),
                prompts(17, 0, checkpoints=([16, 0], [5, 0])),
            ):
                step(layer, batch)
    assert len(served) > 3
    assert served <= warm


def test_the_warm_up_plans_for_the_most_sequences_and_leaves_the_layer_no_cache(load_plugins, convolution):
    load_plugins("force")
    with build("kimi_linear") as layer:
        step(layer, None, rows=40)
    (x, *_), keywords = convolution.call_args
    assert (x.shape[1], len(keywords["state_indices"])) == (40, SLOTS)
    assert not hasattr(layer, "kv_cache")


def test_a_core_whose_layer_has_changed_gives_way_to_the_layers_own(load_plugins, server_log, monkeypatch):
    want = serve_stock("kimi_linear", mixed_batch, state_dtype="auto")
    monkeypatch.setattr(core, "_normalize", lambda norm, *_: norm.epsilon)
    load_plugins("force")
    assert_as_stock(serve("kimi_linear", mixed_batch), want)
    assert "the stock core of vllm" in server_log.text
    assert "has no attribute 'epsilon'" in server_log.text
    assert "vLLM's KDA prefill runs on Tilewright" in server_log.text


@pytest.mark.parametrize(
    ("dim", "backend", "reason"),
    [
        (128, "auto", None),
        (128, "triton", None),
        (128, "flashinfer", "--gdn-prefill-backend is flashinfer"),
        (96, "auto", "with heads of other than 128 channels; TILEWRIGHT_VLLM=force"),
    ],
)
def test_gated_delta_net_is_served_where_it_is_faster_unless_another_backend_is_named(
    dim, backend, reason, load_plugins, server_log, monkeypatch
):
    monkeypatch.setattr("vllm.platforms.current_platform.is_device_capability", lambda x, *_: x == 90)
    load_plugins()
    with build("qwen", dim=dim, backend=backend) as layer:
        assert ("_forward_core" in vars(layer)) == (reason is None)
        assert (layer.gdn_prefill_backend == "triton") == (backend != "flashinfer")
    assert reason in server_log.text if reason else "is set, but" not in server_log.text


def test_with_speculation_qwens_outer_method_is_profiled_through_the_core(load_plugins, convolution):
    load_plugins()
    with build("qwen", torch.bfloat16, 128, drafts=2) as layer:
        layer.enable_fused_gdn_spec_decode = True  # it needs vLLM's binary, but a profiling run does not
        step(layer, None, rows=20)
    assert convolution.call_args.args[0].shape[1] == 20


def test_a_named_backend_keeps_the_layers_own_core(load_plugins, monkeypatch):
    load_plugins("force")
    monkeypatch.setattr(
        f"{MODULES['kimi_k3']}.is_flashinfer_recurrent_kda_prefill_supported", lambda *_: True
    )
    with build("kimi_k3", backend="flashinfer") as layer:
        assert "_forward" not in vars(layer)
        assert layer.get_cache_checkpoint_alignment() == 32
