"""The plugin inside vLLM's own loader and layers. The stock layer is the oracle."""

import os
import subprocess
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch

from tests.hosts.vllm.engine import (
    ENVIRONMENT,
    HEADS,
    KDA_MODELS,
    MODULES,
    NEEDS_VLLM,
    assert_as_stock,
    build,
    mixed_batch,
    serve,
    serve_stock,
    speculative_batch,
)
from tests.integrations.test_vllm_calls import (
    LAYER_CLASSES,
    after_speculative_tokens,
    vllm_call,
    with_checkpoints,
)
from tests.support.cases import raw_case
from tilewright.integrations import vllm as plugin
from tilewright.integrations.vllm import kernel

pytestmark = NEEDS_VLLM


@pytest.mark.parametrize(
    ("model", "batch", "state_dtype"),
    [*((model, mixed_batch, "auto") for model in MODULES), ("kimi_k3", speculative_batch, "bfloat16")],
)
def test_a_layer_gives_its_stock_output_states_and_checkpoint(
    model, batch, state_dtype, load_plugins, server_log
):
    want = serve_stock(model, batch, state_dtype=state_dtype)
    assert "Tilewright" not in server_log.text

    load_plugins("force", cores=False)
    assert_as_stock(serve(model, batch, state_dtype=state_dtype), want)
    assert (
        f"vLLM's {'Gated DeltaNet' if model == 'qwen' else 'KDA'} prefill runs on Tilewright"
        in server_log.text
    )
    assert "warm-up failed" not in server_log.text


def layouts(call):
    return {
        name: (type(x), x.dtype, x.shape, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x
        for name, x in call.items()
    }


@pytest.mark.parametrize(
    ("model", "batch"), [*((model, mixed_batch) for model in KDA_MODELS), ("kimi_k3", speculative_batch)]
)
def test_a_layer_passes_exactly_what_the_tests_without_vllm_pass(model, batch, load_plugins, monkeypatch):
    """In the models' own dtype and head size. Only layouts count, so the convolution's kernel is skipped."""
    conv = "vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_fwd_kernel"
    monkeypatch.setattr(conv, mock.MagicMock())
    seams = plugin.LAYERS[LAYER_CLASSES[model]]
    spied = seams.kernel._replace(replacement=(spy := mock.Mock(wraps=seams.kernel.replacement)))
    monkeypatch.setitem(plugin.LAYERS, LAYER_CLASSES[model], seams._replace(kernel=spied))
    load_plugins(cores=False)
    serve(model, batch, padding=0, dtype=torch.bfloat16, dim=128)

    case = raw_case([1, 67, 6], HEADS, "softplus" if model == "kimi_linear" else "bounded_slow")
    want = with_checkpoints(vllm_call(model, case), [0, 64, 0])
    if batch is speculative_batch:
        want, _ = after_speculative_tokens(want, 1)
    assert layouts(spy.call_args.kwargs) == layouts(want)


@pytest.mark.parametrize("model", ["kimi_k3", "glm"])
def test_flashkda_is_displaced_unless_the_user_names_it(model, load_plugins, server_log, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm._flashkda_C", ModuleType("binary"))
    monkeypatch.setattr(sys.modules["vllm"], "_flashkda_C", ModuleType("binary"), raising=False)
    monkeypatch.setattr(torch.ops._flashkda_C, "get_workspace_size", lambda *_: 1, raising=False)

    def chosen(backend):
        with build(model, torch.bfloat16, 128, backend) as layer:
            return layer.kda_prefill_backend

    assert chosen("auto") == "flashkda"
    load_plugins()
    assert chosen("auto") == "triton"
    assert chosen("flashkda") == "flashkda"
    assert "does not run on Tilewright, since --kda-prefill-backend is flashkda" in server_log.text


def test_loading_twice_changes_nothing_more(load_plugins):
    from vllm.model_executor.custom_op import PluggableLayer

    def load_and_build():
        load_plugins()
        with build("kimi_k3"):
            return PluggableLayer.__new__, sys.modules[MODULES["kimi_k3"]].resolve_kda_prefill_backend

    assert load_and_build() == load_and_build()


def prefill_of(model):
    return plugin.LAYERS[LAYER_CLASSES[model]].kernel.seam.resolve()


@pytest.mark.parametrize(
    ("switch", "capability", "nvidia", "reason"),
    [
        ("", (9, 0), True, None),
        ("1", (10, 0), True, "has not been measured faster on sm_100"),
        ("force", (9, 4), False, "is for NVIDIA GPUs"),
    ],
)
def test_the_stock_kernel_stays_without_the_opt_in_or_a_gpu_on_which_ours_is_faster(
    switch, capability, nvidia, reason, load_plugins, server_log, monkeypatch
):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    monkeypatch.setattr(current_platform, "is_cuda", lambda: nvidia)
    monkeypatch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(*capability))
    load_plugins(switch)
    with build("bailing"):
        assert prefill_of("bailing").__module__.startswith("vllm.")
    assert reason in server_log.text if reason else "TILEWRIGHT" not in server_log.text


def test_layers_that_share_a_seam_both_run_on_tilewright(load_plugins, server_log):
    load_plugins()
    with build("kimi_linear"), build("kimi_k3", torch.bfloat16, 128) as layer:
        assert layer.kda_prefill_backend == "triton"
    assert prefill_of("kimi_k3") is kernel.kimi_prefill
    assert "stock kernels" not in server_log.text


def test_a_layer_whose_seam_has_changed_keeps_its_kernel_and_its_chooser(
    load_plugins, server_log, monkeypatch
):
    def chunk_kda_with_fused_gate(q, k, v, cache): ...

    layer = plugin.LAYERS["KimiK3DeltaAttention"]
    chooser = layer.chooser.resolve()
    monkeypatch.setattr(layer.kernel.seam.path, chunk_kda_with_fused_gate)
    load_plugins()
    with build("kimi_k3"):
        assert (layer.kernel.seam.resolve(), layer.chooser.resolve()) == (chunk_kda_with_fused_gate, chooser)
    assert f"{layer.kernel.seam.path} now takes cache" in server_log.text


def test_a_layer_that_was_renamed_or_calls_another_kernel_is_named(load_plugins, server_log):
    from vllm.model_executor.custom_op import PluggableLayer

    class KimiK4DeltaAttention(PluggableLayer): ...

    class Glm5NextLinearAttention(PluggableLayer): ...

    load_plugins()
    KimiK4DeltaAttention(), Glm5NextLinearAttention()
    assert "does not know the layer KimiK4DeltaAttention" in server_log.text
    assert "Glm5NextLinearAttention no longer calls chunk_kda_with_fused_gate" in server_log.text


FRESH_PROCESS = f"""
import sys, torch
torch.cuda._lazy_init = lambda: sys.exit("CUDA was initialised")
import tilewright.integrations.vllm as plugin
assert "vllm" not in sys.modules
from vllm.plugins import load_general_plugins
load_general_plugins()
assert sys.modules.keys().isdisjoint({list(MODULES.values())})
from vllm.config.logging import LoggingConfig
from vllm.logger import configure_logging
configure_logging(LoggingConfig())
from tilewright.runtime.log import announce
announce("this reaches the server's log")
"""


def test_in_a_fresh_process_loading_imports_no_model_starts_no_cuda_and_joins_the_log(entry_point):
    path = os.pathsep.join([str(entry_point), *sys.path])
    environment = os.environ | ENVIRONMENT | {"TILEWRIGHT_VLLM": "1", "PYTHONPATH": path}
    child = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    assert "this reaches the server's log" in child.stdout
