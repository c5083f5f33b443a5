"""The plugin inside vLLM's own loader and layers, on a CPU. `install-vllm` installs what this needs.

vLLM's Triton kernels run in the interpreter, its KDA kernels among them, so the stock layer is the oracle.
`host` and `build` hold what stands in for the GPU and the engine.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import itertools
import logging
import os
import re
import subprocess
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.integrations.test_vllm_calls import (
    LAYER_CLASSES,
    after_speculative_tokens,
    vllm_call,
    with_checkpoints,
)
from tests.support.cases import assert_close, raw_case
from tilewright.integrations import vllm as plugin
from tilewright.runtime.log import announce, logger

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter, so no visible GPU"),
]

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # otherwise vLLM, finding no driver, replaces Triton with a placeholder
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",  # the interpreter cannot autotune
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
MODULES = {
    "kimi_linear": "vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn",
    "kimi_k3": "vllm.models.kimi_k3.nvidia.kda",
    "glm": "vllm.models.glm5next.common.kda",
    "bailing": "vllm.model_executor.models.bailing_moe_v3",
}
HIDDEN, HEADS, DIM = 32, 2, 32
SLOTS, PAGE_BYTES = 8, 1 << 18
PREFIX = "model.layers.0.self_attn"


def gather_states(pool, slots, resumes):
    return pool[slots].masked_fill(~resumes[:, None, None, None], 0)


def scatter_states(pool, states, slots):
    pool[slots] = states.to(pool.dtype)


scatter_states.register_warmup = lambda **_: None


class WithPrivateGrid:
    """A kernel whose grid function overwrites its arguments, which only the interpreter minds."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.kernel[lambda arguments: grid(dict(arguments))]


class LoopIndex(int):
    """Compiled, a loop's index is a tensor; interpreted, it is an int."""

    def to(self, dtype):
        return int(self)


def bind_aliases_late(patch):
    """vLLM keeps aliases such as `exp2 = tl.exp2`, but the interpreter swaps `tl`'s members at a launch."""
    import triton.language as tl

    kernel_modules = [module for name, module in sys.modules.items() if re.match("vllm.*third_party", name)]
    for module, name in itertools.product(kernel_modules, ("exp", "exp2", "log", "gather")):
        if getattr(module, name, None) is getattr(tl, name):
            patch.setattr(module, name, lambda *args, name=name, **kwargs: getattr(tl, name)(*args, **kwargs))


@pytest.fixture(scope="module")
def host(entry_point):
    """vLLM as on one Hopper GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.syspath_prepend(entry_point)
        from vllm.platforms import current_platform

        patch.setattr(current_platform, "is_pin_memory_available", lambda: False)  # read on import
        # GLM's package without its __init__, which imports the vision tower and so torchvision.
        glm = importlib.util.module_from_spec(importlib.util.find_spec("vllm.models.glm5next"))
        patch.setitem(sys.modules, glm.__name__, glm)
        modules = {model: importlib.import_module(module) for model, module in MODULES.items()}
        # Linear layers import this late, and on a CUDA platform the import calls vLLM's binary.
        importlib.import_module("vllm.model_executor.layers.quantization.online.fp8")

        from vllm.distributed import parallel_state
        from vllm.model_executor.layers.mamba.ops import causal_conv1d as conv
        from vllm.models.kimi_k3.nvidia.ops.third_party.kda import chunk_intra_token_parallel as intra
        from vllm.platforms.interface import DeviceCapability
        from vllm.third_party.flash_linear_attention.ops import chunk_delta_h as scan

        patch.setattr(current_platform, "is_cuda", lambda: True)
        patch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0))
        patch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)  # called when the workspace grows
        patch.setattr(conv, "_causal_conv1d_fwd_kernel", WithPrivateGrid(conv._causal_conv1d_fwd_kernel))
        for module in modules.values():  # these two refuse a CPU tensor
            patch.setattr(module, "gather_initial_states", gather_states, raising=False)
            patch.setattr(module, "scatter_states", scatter_states, raising=False)
        uncompiled = modules["glm"]._cast_sigmoid.__wrapped__
        patch.setattr(modules["glm"], "_cast_sigmoid", uncompiled)
        patch.setattr(scan, "range", lambda stop: map(LoopIndex, range(stop)), raising=False)
        tuner = intra.chunk_kda_fwd_kernel_intra_token_parallel.fn  # all heads in one program saves seconds
        patch.setattr(tuner, "configs", [config for config in tuner.configs if config.kwargs["BH"] == HEADS])
        bind_aliases_late(patch)
        yield


@pytest.fixture
def load_plugins(host, monkeypatch):
    """Runs vLLM's loader, and after the test undoes whatever the plugin did."""
    from vllm import plugins
    from vllm.model_executor.custom_op import PluggableLayer

    changed = [(PluggableLayer, "__new__"), (logger, "parent")]
    for layer in plugin.LAYERS.values():
        changed += [(importlib.import_module(x.module), x.name) for x in (layer.prefill, layer.chooser) if x]
    monkeypatch.setattr(plugin, "_replaced", set())
    for owner, name in changed:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setenv("TILEWRIGHT_VLLM", "1")
    monkeypatch.setenv("VLLM_PLUGINS", "tilewright")

    def load():
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()

    yield load
    for cached in (plugin._watch_construction, plugin._plug_into, announce):
        cached.cache_clear()


@pytest.fixture
def server_log(host, caplog, monkeypatch):
    """What reaches the handlers of vLLM's logger."""
    caplog.set_level(logging.INFO, "vllm")
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", False)
    return caplog


@contextlib.contextmanager
def build(model, dtype=torch.float16, dim=DIM, backend="auto", state_dtype="auto"):
    """One layer, in the context that it needs. Float16, since the interpreter cannot multiply bfloat16."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.config.device import DeviceConfig
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker import workspace

    engine = VllmConfig(device_config=DeviceConfig("cpu"), additional_config={"kda_prefill_backend": backend})
    engine.model_config = SimpleNamespace(dtype=dtype)
    engine.cache_config.enable_prefix_caching = True
    engine.cache_config.mamba_ssm_cache_dtype = state_dtype
    engine.scheduler_config.max_num_seqs = SLOTS
    config = model_config(model, dim)
    layer_class = getattr(sys.modules[MODULES[model]], LAYER_CLASSES[model])
    # A new workspace, or the stock layer's checkpoint would still lie where the plugin's is looked for.
    new_workspace = mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    with new_workspace, set_current_vllm_config(engine), set_default_torch_dtype(dtype):
        if model == "bailing":
            layer = layer_class(config, None, 0, PREFIX, engine.model_config, engine.cache_config)
        else:
            layer = layer_class(config, engine, PREFIX)
        yield layer


def model_config(model, dim):
    kimi = {"head_dim": dim, "num_heads": HEADS, "short_conv_kernel_size": 4}
    own = {
        "kimi_linear": {"linear_attn_config": kimi},
        "kimi_k3": {"linear_attn_config": kimi | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}},
        "glm": {
            "linear_head_dim": dim,
            "linear_num_heads": HEADS,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
        },
        "bailing": {
            "head_dim": dim,
            "num_attention_heads": HEADS,
            "short_conv_kernel_size": 4,
            "no_kda_lora": True,
        },
    }
    return SimpleNamespace(hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=1e-5, **own[model])


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def mixed_batch():
    """A decode, a resumed prefill with a checkpoint for slot 5, and a new prefill."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
    from vllm.models.kimi_k3.nvidia.kda_metadata import KimiK3KDAMetadata
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    starts = ints(0, 1, 68, 74)
    nums_dict, batch_ptr, chunk_offsets = compute_causal_conv1d_metadata(starts, device=starts.device)
    return KimiK3KDAMetadata(  # a subclass of what the other layers take
        num_prefills=2,
        num_prefill_tokens=73,
        num_decodes=1,
        num_decode_tokens=1,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=74,
        has_initial_state=torch.tensor([True, True, False]),
        non_spec_query_start_loc=starts,
        non_spec_state_indices_tensor=ints(3, 1, 4),
        checkpoint=MambaPrefillCheckpointMetadata(ints(0, 64, 0), ints(0, 5, 0)),
        nums_dict=nums_dict,
        batch_ptr=batch_ptr,
        token_chunk_offset_ptr=chunk_offsets,
    )


def speculative_batch():
    """One token to verify, and then `mixed_batch`."""
    return dataclasses.replace(
        mixed_batch(),
        num_spec_decodes=1,
        num_spec_decode_tokens=1,
        num_actual_tokens=75,
        spec_token_start=0,
        non_spec_token_start=1,
        spec_query_start_loc=ints(0, 1),
        spec_state_indices_tensor=ints([6]),
        num_accepted_tokens=ints(1),
    )


@torch.inference_mode()
def serve(model, batch, **options):
    """The layer's output, and its pool of states afterwards."""
    from vllm.forward_context import ForwardContext, override_forward_context

    with build(model, **options) as layer:
        torch.manual_seed(0)
        for parameter in layer.parameters():
            parameter.normal_(std=0.2)
        layer.dt_bias.uniform_(-7, -1)  # slow enough that an initial state outlives its sequence
        layer.bind_kv_cache(torch.zeros(SLOTS, 1, 1, PAGE_BYTES, dtype=torch.int8))
        for pool in layer.kv_cache:
            pool.copy_(0.1 * torch.randn(pool.shape))
        hidden = torch.randn(batch.num_actual_tokens, HIDDEN)
        with override_forward_context(ForwardContext({PREFIX: layer}, {PREFIX: batch}, {})):
            if model == "bailing":
                layer(hidden, None, out := torch.empty_like(hidden))
            else:
                out = layer(hidden, None)
    return out, layer.kv_cache[1]


@pytest.mark.parametrize(
    ("model", "batch", "state_dtype"),
    [*((model, mixed_batch, "auto") for model in MODULES), ("kimi_k3", speculative_batch, "bfloat16")],
)
def test_a_layer_gives_its_stock_output_states_and_checkpoint(
    model, batch, state_dtype, load_plugins, server_log
):
    want_out, want_pool = serve(model, batch(), state_dtype=state_dtype)
    assert "Tilewright" not in server_log.text

    load_plugins()
    out, pool = serve(model, batch(), state_dtype=state_dtype)
    assert "vLLM's KDA prefill runs on Tilewright" in server_log.text
    assert_close(out, want_out, 5e-3, head_axis=0)
    assert_close(pool, want_pool, 1e-2 if state_dtype == "bfloat16" else 5e-3, head_axis=0)


def layouts(call):
    return {
        name: (type(x), x.dtype, x.shape, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x
        for name, x in call.items()
    }


@pytest.mark.parametrize(
    ("model", "batch"), [*((model, mixed_batch) for model in MODULES), ("kimi_k3", speculative_batch)]
)
def test_a_layer_passes_exactly_what_the_tests_without_vllm_pass(model, batch, load_plugins, monkeypatch):
    """In the models' own dtype and head size. Only layouts count, so the convolution's kernel is skipped."""
    conv = "vllm.model_executor.layers.mamba.ops.causal_conv1d._causal_conv1d_fwd_kernel"
    monkeypatch.setattr(conv, mock.MagicMock())
    seam = plugin.LAYERS[LAYER_CLASSES[model]]
    spy = mock.Mock(wraps=seam.replacement)
    monkeypatch.setitem(plugin.LAYERS, LAYER_CLASSES[model], seam._replace(replacement=spy))
    load_plugins()
    serve(model, batch(), dtype=torch.bfloat16, dim=128)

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
    return plugin.LAYERS[LAYER_CLASSES[model]].prefill.resolve()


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

    monkeypatch.setenv("TILEWRIGHT_VLLM", switch)
    monkeypatch.setattr(current_platform, "is_cuda", lambda: nvidia)
    monkeypatch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(*capability))
    load_plugins()
    with build("bailing"):
        assert prefill_of("bailing").__module__.startswith("vllm.")
    assert reason in server_log.text if reason else "TILEWRIGHT" not in server_log.text


def test_layers_that_share_a_seam_both_run_on_tilewright(load_plugins, server_log):
    load_plugins()
    with build("kimi_linear"), build("kimi_k3", torch.bfloat16, 128) as layer:
        assert layer.kda_prefill_backend == "triton"
    assert prefill_of("kimi_k3") is plugin.kimi_prefill
    assert "stock kernels" not in server_log.text


def test_a_layer_whose_seam_has_changed_keeps_its_kernel_and_its_chooser(
    load_plugins, server_log, monkeypatch
):
    def chunk_kda_with_fused_gate(q, k, v, cache): ...

    layer = plugin.LAYERS["KimiK3DeltaAttention"]
    chooser = layer.chooser.resolve()
    monkeypatch.setattr(layer.prefill.path, chunk_kda_with_fused_gate)
    load_plugins()
    with build("kimi_k3"):
        assert (layer.prefill.resolve(), layer.chooser.resolve()) == (chunk_kda_with_fused_gate, chooser)
    assert f"{layer.prefill.path} now takes cache" in server_log.text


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
plugin.announce("this reaches the server's log")
"""


def test_in_a_fresh_process_loading_imports_no_model_starts_no_cuda_and_joins_the_log(entry_point):
    path = os.pathsep.join([str(entry_point), *sys.path])
    environment = os.environ | ENVIRONMENT | {"TILEWRIGHT_VLLM": "1", "PYTHONPATH": path}
    child = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS], env=environment, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    assert "this reaches the server's log" in child.stdout
