"""The plugin inside SGLang's own loader, backend and layers. The stock layer is the oracle."""

import logging
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from tests.hosts.sglang.server import DIM, MODELS, NEEDS_SGLANG, VISION_OPERATORS, srt
from tests.integrations.test_sglang_calls import (
    HEADS,
    TRACKED,
    make_pool,
    model_case,
    sglang_call,
)
from tests.support.absent_gpu import binaries_needed
from tests.support.cases import TOLERANCE, assert_close
from tilewright.integrations import sglang as plugin
from tilewright.integrations.sglang import kernels
from tilewright.kda.common.workspace import SCRATCH_BUDGET

pytestmark = NEEDS_SGLANG


def assert_as_stock(got, want):
    tolerance = TOLERANCE[want[0].dtype]
    assert_close(got[0], want[0], tolerance, head_axis=1)
    assert_close(got[1], want[1], tolerance, head_axis=0)  # slot by slot
    assert torch.equal(got[2], want[2])


@pytest.mark.usefixtures("float32_operands")
@pytest.mark.parametrize(
    ("model", "radix", "graph"),
    [("kimi_linear", False, False), ("kimi_k3", True, False), ("glm", True, True), ("bailing", False, True)],
)
def test_a_layer_gives_the_stock_output_states_and_snapshots(
    model, radix, graph, make_server, load_plugins, chunk_kda
):
    server = make_server(model, radix=radix)
    load_plugins(opt_in=False)
    want = server.forward(server.build_backend(), graph)
    assert not chunk_kda.called

    load_plugins(opt_in=True)
    assert_as_stock(server.forward(server.build_backend(), graph), want)
    assert chunk_kda.call_count == 3  # two are its warm-up


@pytest.mark.usefixtures("float32_operands", "real_convolution")
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(("model", "dtype"), [("kimi_k3", torch.float32), ("qwen", torch.float16)], ids=str)
def test_under_force_the_convolution_and_gated_delta_net_give_the_stock_results(
    model, dtype, graph, make_server, load_plugins, monkeypatch
):
    server = make_server(model, dtype=dtype, radix=True)
    monkeypatch.setattr(f"{plugin.SNAPSHOT_RULE.module}.MAX_FUSED_QKV_SPLIT_DIM", 0)  # that copy is CUDA's
    load_plugins(opt_in=False)
    want = server.forward(server.build_backend(), graph)

    names = "causal_conv1d", "chunk_gated_delta_rule" if model == "qwen" else "chunk_kda"
    for name in names:
        monkeypatch.setattr(kernels, name, Mock(wraps=getattr(kernels, name)))
    load_plugins("force")
    assert_as_stock(server.forward(server.build_backend(), graph), want)
    assert all(getattr(kernels, name).called for name in names)


@pytest.mark.parametrize("model", ["kimi_linear", "qwen"])
def test_the_first_prefill_needs_every_binary_that_a_later_one_can(model, make_server, load_plugins):
    server = make_server(model, 2, torch.bfloat16, dim=128)
    load_plugins("force")
    backend = server.build_backend()
    with binaries_needed("sm_90") as warm:
        server.forward(backend)
    server.radix = True
    with binaries_needed("sm_90") as served:
        server.forward(backend)
    assert len(served) > 3
    assert served <= warm


@pytest.mark.parametrize(("dim", "served"), [(128, True), (64, False)])
def test_unless_forced_only_what_was_measured_faster_is_replaced(
    dim, served, make_server, load_plugins, caplog
):
    load_plugins(opt_in=True)
    make_server().build_backend()
    kernel = make_server("qwen", dim=dim).build_backend().kernel_dispatcher.extend_kernel
    assert ("extend" in vars(kernel)) == served
    assert ("heads of other than 128 channels; TILEWRIGHT_SGLANG=force" in caplog.text) != served
    assert all(x.resolve() is not kernels.convolve for x in plugin.KDA.convolutions + plugin.GDN.convolutions)


@pytest.mark.parametrize(
    ("has_states", "arch", "kept"),
    [(True, "sm_90", SCRATCH_BUDGET), (False, "sm_90", 0), (True, "sm_100", 0)],
)
def test_the_cache_leaves_room_for_scratch_where_tilewright_will_run(
    has_states, arch, kept, make_server, load_plugins, monkeypatch
):
    make_server()  # for its server arguments
    module = srt("mem_cache.kv_cache_configurator")
    monkeypatch.setattr(module, "get_available_gpu_memory", lambda *_, **__: 70)
    monkeypatch.setattr(module, "get_schedule", lambda: Mock(mem_fraction_static=0.75))
    monkeypatch.setattr(module, "get_parallel", lambda: Mock(launch_world_size=1))
    own = {"_handle_max_mamba_cache": lambda gib: gib, "_dflash_draft_kv_ring_bytes": lambda: 0}
    configurator = Mock(mambaish_config=has_states or None, post_capture_kv_active=False, **own)
    configurator.model_config.is_multimodal = False
    monkeypatch.setitem(sys.modules, "setproctitle", Mock())  # only the scheduler needs it
    monkeypatch.setattr(plugin.CACHE_BUDGET.path, plugin.CACHE_BUDGET.resolve())
    monkeypatch.setattr(plugin.WORKER_START.path, plugin.WORKER_START.resolve())
    monkeypatch.setattr("sglang.srt.managers.tp_worker.TpModelWorker", Mock())
    load_plugins(opt_in=True, arch=arch)
    plugin.WORKER_START.resolve()(Mock())
    assert plugin.CACHE_BUDGET.resolve()(configurator, 80) == (50 << 30) - kept


def layout(x):
    if not isinstance(x, torch.Tensor):
        return x
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return type(x), x.shape, strides, x.dtype, x.data_ptr() % 16 == 0


class Reached(Exception):
    pass


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("radix", [False, True], ids=["plain", "radix"])
@pytest.mark.parametrize("model", MODELS)
def test_the_calls_that_run_on_a_gpu_are_those_of_the_real_layers(model, radix, graph, make_server):
    server = make_server(model, HEADS, torch.bfloat16, radix)
    backend = server.build_backend()
    backend.kernel_dispatcher.extend_kernel.extend = extend = Mock(side_effect=Reached)
    with pytest.raises(Reached):
        server.forward(backend, graph)

    case = model_case(model, dims=(DIM, DIM))
    pool = make_pool(case)
    tensors, keywords = sglang_call(model, case, pool, TRACKED if radix else None, graph)
    real_tensors, real_keywords = extend.call_args
    assert [layout(x) for x in real_tensors] == [layout(x) for x in tensors]
    for name, x in keywords.items():
        # A graph's table can lie anywhere in its buffer, but the plugin passes on a fresh product.
        real = real_keywords[name].clone() if radix and name == "track_chunk_idx" else real_keywords[name]
        assert layout(real) == layout(x), name
        if isinstance(x, torch.Tensor) and x.dtype == torch.int32:
            assert torch.equal(real, x), name


def test_decode_stays_stock(make_server, load_plugins, chunk_kda):
    server = make_server()
    load_plugins(opt_in=True)
    out, *_ = server.forward(server.build_backend(), mode="DECODE")
    assert out.isfinite().all()
    assert not chunk_kda.called


def test_a_drafts_extend_stays_stock(make_server, load_plugins, chunk_kda, monkeypatch):
    server = make_server()
    load_plugins(opt_in=True)
    monkeypatch.setattr(
        srt("layers.attention.linear.kernels.kda_triton"), "chunk_kda", Mock(side_effect=Reached)
    )
    with pytest.raises(Reached):
        server.forward(server.build_backend(), mode="DRAFT_EXTEND_V2")
    assert not chunk_kda.called


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_inference_asks_for_batch_invariance(
    deterministic, make_server, load_plugins, chunk_kda
):
    server = make_server()
    load_plugins(opt_in=True)
    settings = srt("runtime_context").get_exec().deterministic
    with settings.override(enable_deterministic_inference=deterministic):
        backend = server.build_backend()
    server.forward(backend)
    assert chunk_kda.call_args.kwargs["batch_invariant"] is deterministic


def test_the_log_says_which_kernel_runs(make_server, load_plugins, caplog):
    server = make_server()
    load_plugins(opt_in=True)
    with caplog.at_level(logging.INFO, "tilewright"):
        server.build_backend()
    assert "SGLang's KDA prefill runs on Tilewright" in caplog.text


def test_another_prefill_kernel_is_kept_with_a_warning(make_server, load_plugins, caplog):
    server = make_server()
    load_plugins(opt_in=True)
    dispatcher = server.build_backend(prefill="flashkda").kernel_dispatcher
    assert "runs on FlashKDAKernel; for Tilewright, pass --linear-attn-prefill-backend triton" in caplog.text
    assert "extend" not in vars(dispatcher.extend_kernel) | vars(dispatcher.triton_kernel)


@pytest.mark.parametrize("arch", ["sm_100", "gfx950"])
@pytest.mark.parametrize("switch", [True, "force"])
def test_a_gpu_with_no_measured_gain_keeps_the_stock_kernel_unless_forced(
    switch, arch, make_server, load_plugins
):
    server = make_server()
    load_plugins(switch, arch)
    assert ("extend" in vars(server.build_backend().kernel_dispatcher.extend_kernel)) == (switch == "force")


def test_a_kernel_that_reads_a_new_keyword_is_kept_with_a_warning(
    make_server, load_plugins, caplog, monkeypatch
):
    def extend(self, *tensors, **kwargs):
        return kwargs["state_scale"]

    server = make_server()
    monkeypatch.setattr(plugin.KDA.extend.path, extend)
    load_plugins(opt_in=True)
    assert "extend" not in vars(server.build_backend().kernel_dispatcher.extend_kernel)
    assert "TritonKDAKernel.extend now takes state_scale" in caplog.text


def test_a_backend_of_another_linear_attention_is_left_alone(make_server, load_plugins, caplog):
    server = make_server()
    load_plugins(opt_in=True)
    other = srt("layers.attention.hybrid_linear_attn_backend").MambaAttnBackendBase
    assert type(server.build_backend(backend_class=other)) is other
    assert not [record for record in caplog.records if record.name == "tilewright"]


def test_a_fresh_process_applies_the_hook_without_importing_the_kernels(entry_point):
    """Most of SGLang's processes must stay off the GPU, and importing its kernels asks Triton for one."""
    script = f"""
import sys, types
sys.modules[{VISION_OPERATORS!r}] = types.ModuleType({VISION_OPERATORS!r})
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
assert HookRegistry._patched == {{{plugin.BACKEND_FACTORY.path!r}}}, HookRegistry._patched
assert "sglang.kernels.ops.attention.fla.utils" not in sys.modules
"""
    path = os.pathsep.join([str(entry_point), *sys.path])
    environment = os.environ | {"TILEWRIGHT_SGLANG": "1", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
