"""The plugin inside SGLang's own loader, backend and layers, on a CPU. `install-sglang` installs them.

SGLang's Triton kernels run in the interpreter, its KDA kernels among them, so the stock layer is the oracle.
The `host` fixture holds what is stood in for; the runner is the one from SGLang's own test kit.
"""

import contextlib
import importlib
import importlib.util
import logging
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.integrations.test_sglang_calls import (
    BUCKET,
    BUCKET_SEQUENCES,
    HEADS,
    LENGTHS,
    SLOT_OF,
    SLOTS,
    TRACKED,
    make_pool,
    model_case,
    sglang_call,
)
from tests.support.cases import TOLERANCE, assert_close
from tilewright.integrations import sglang as plugin
from tilewright.runtime.log import announce

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter, so no visible GPU"),
    pytest.mark.filterwarnings("ignore:::sglang", "ignore::DeprecationWarning"),
]

MODELS = ["kimi_linear", "kimi_k3", "glm", "bailing"]
HIDDEN, DIM = 32, 32
PREFIXES = [9, 0, 64, 128]
TRACK_LENGTHS = [-1, 150, 64, 65]
"""No snapshot; one in the last chunk; one at the end; one at a branch point, which SGLang marks with +1."""
TRACK_SLOTS = [0, 3, 4, 6]

VISION_OPERATORS = "torchvision._meta_registrations"
"""SGLang's configs import torchvision, whose operators do not load beside a CPU build of torch."""


def srt(name):
    return importlib.import_module(f"sglang.srt.{name}")


def adapt_to_interpreter(patch):
    """It cannot autotune, call libdevice, or see a builtin behind an alias, and its loops count in ints."""
    import triton.language as tl
    from triton.runtime.autotuner import Autotuner

    def run_first_config(self, *arguments, **keywords):
        return self.fn.run(*arguments, **keywords, **self.configs[0].all_kwargs())

    def count_in_tensors(end):
        return (tl.full([], index, tl.int32) for index in range(end))

    fla = "sglang.kernels.ops.attention.fla"
    patch.setattr(Autotuner, "run", run_first_config)
    for name in ("exp", "exp2", "log", "log2", "gather"):  # first, since the other modules copy them
        patch.setattr(f"{fla}.op.{name}", lambda *a, name=name, **k: getattr(tl, name)(*a, **k))
    patch.setattr(f"{fla}.kda.libdevice", tl)
    patch.setattr(f"{fla}.chunk_delta_h.range", count_in_tensors, raising=False)


class NoConvolution:
    """Interpreting the real kernel would double this file's time. Its launcher still lays out q, k and v."""

    def __getitem__(self, grid):
        return self.copy

    def copy(self, x, weight, bias, states, slots, resumes, boundaries, out, *sizes, **constants):
        out.copy_(x)


@pytest.fixture(scope="module")
def host(entry_point):
    """SGLang's test kit for KDA, with what needs a GPU stood in for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(entry_point)
        patch.setitem(sys.modules, VISION_OPERATORS, ModuleType(VISION_OPERATORS))
        patch.setenv("SGLANG_KDA_PREFILL_GRAPH_MAX_SEQS", str(BUCKET_SEQUENCES))
        patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        adapt_to_interpreter(patch)
        patch.setattr(
            "sglang.kernels.ops.mamba.causal_conv1d_triton._causal_conv1d_fwd_kernel", NoConvolution()
        )
        kit = importlib.import_module("sglang.test.kits.attention_unittest.attention_methods.kda_attention")
        ranks = {"tp_size": 1, "tp_rank": 0, "attn_tp_size": 1, "attn_tp_rank": 0}
        alone = SimpleNamespace(world_size=1, rank_in_group=0)
        with kit.get_parallel().override(**ranks, tp_group=alone, attn_tp_group=alone):
            yield kit


@pytest.fixture
def load_plugins(host, monkeypatch):
    """Runs SGLang's loader as a fresh process would, with the switch on or off."""
    registry, plugins = srt("layers.attention.attention_registry"), srt("plugins")
    stock = registry._create_linear_attention_backend

    def load(opt_in, arch="sm_90"):
        monkeypatch.setenv("TILEWRIGHT_SGLANG", opt_in if opt_in == "force" else str(int(opt_in)))
        monkeypatch.setattr(plugin, "describe_device", lambda device: SimpleNamespace(arch=arch))
        monkeypatch.setattr(registry, "_create_linear_attention_backend", stock)
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        plugins.HookRegistry.reset()
        announce.cache_clear()
        plugins.load_plugins()

    yield load
    plugins.HookRegistry.reset()


def make_layer(model, heads):
    bound = None if model == "kimi_linear" else -5.0
    sizes = {"head_dim": DIM, "num_heads": heads, "short_conv_kernel_size": 2}
    linear = sizes | {"kda_layers": [1], "full_attn_layers": [], "gate_lower_bound": bound}
    config = srt("configs.kimi_linear").KimiLinearConfig(
        linear_attn_config=linear | {"use_full_rank_gate": model == "kimi_k3"},
        dtype=torch.get_default_dtype(),
    )
    if model == "bailing":
        gate = {"no_kda_lora": True, "kda_safe_gate": True, "kda_lower_bound": bound}
        config = SimpleNamespace(**sizes, **gate, num_attention_heads=heads, v_head_dim=DIM)
    module, name = {
        "kimi_linear": ("kimi_linear", "KimiDeltaAttention"),
        "kimi_k3": ("kimi_k3", "KimiK3DeltaAttention"),
        "glm": ("glm5_next", "Glm5NextLinearAttention"),
        "bailing": ("bailing_moe_v3", "BailingKDA"),
    }[model]
    layer = getattr(srt(f"models.{module}"), name)(0, HIDDEN, config)
    for name, parameter in layer.named_parameters():
        parameter.data.normal_(mean=-2 if name == "dt_bias" else 0, std=0.3)
    if model == "kimi_k3":
        layer._merge_bfa_weights()  # as loading its weights would
    return layer


class Server:
    """One KDA layer of a model, with its backend and its pools."""

    def __init__(self, kit, model, heads, dtype, radix):
        self.kit, self.radix, self.heads = kit, radix, heads
        self.runner = kit.MockKDAModelRunner(
            case=self.describe(),
            model_config=kit.TinyKDAModelConfig(num_heads=heads, head_dim=DIM, context_len=BUCKET),
            dtype=dtype,
            device="cpu",
            max_context_len=BUCKET,
            head_dim=DIM,
            head_k_dim=DIM,
            head_v_dim=DIM,
            runner_batch_size=SLOTS - 1,
        )
        torch.manual_seed(0)
        with srt("model_loader.utils").set_default_torch_dtype(dtype):
            self.layer = make_layer(model, heads)
        self.hidden = torch.randn(BUCKET, HIDDEN, dtype=dtype)

    def describe(self, mode="EXTEND"):
        mode = self.kit.ForwardMode[mode]
        return self.kit.KDAAttentionCase("", "triton", mode, self.heads, self.heads, 1, PREFIXES, LENGTHS)

    def build_backend(self, prefill="triton", backend_class=None):
        utils = srt("layers.attention.linear.utils")
        choice = utils.LinearAttnBackends(*map(utils.LinearAttnKernelBackend, ["triton", prefill, "triton"]))
        create = srt("layers.attention.attention_registry")._create_linear_attention_backend
        with self.kit.get_model().override(linear_attn_backends=choice):
            return create(self.runner, backend_class or self.kit.KDAAttnBackend)

    def make_batch(self, mode):
        batch = self.kit._make_forward_batch(
            self.describe(mode), self.runner, max_context_len=BUCKET, device="cpu"
        )
        self.runner.req_to_token_pool.req_index_to_mamba_index_mapping[:4] = torch.tensor(SLOT_OF)
        if self.radix:
            batch.mamba_prefill_track_mask_cpu = [length > 0 for length in TRACK_LENGTHS]
            batch.mamba_track_seqlens_cpu = [a + b for a, b in zip(PREFIXES, TRACK_LENGTHS, strict=True)]
            batch.mamba_track_mask = torch.tensor(batch.mamba_prefill_track_mask_cpu)
            batch.mamba_track_seqlens = torch.tensor(batch.mamba_track_seqlens_cpu)
            batch.mamba_track_indices = torch.tensor(TRACK_SLOTS)
        return batch

    @torch.no_grad()
    def forward(self, backend, graph=False, mode="EXTEND"):
        """The layer's output, and the pool after it. Every run starts from the same states."""
        cache, batch = backend.state_layer_cache(0), self.make_batch(mode)
        for pool in (cache.temporal, cache.conv[0]):
            pool.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
        if graph:
            assert backend.supports_prefill_graph_extend()
            batch.extend_num_tokens = BUCKET
            with srt("runtime_context").get_exec().mamba.override(enable_mamba_extra_buffer=self.radix):
                backend.init_prefill_graph_metadata(batch)
        else:
            backend.init_forward_metadata(batch)
        hidden = self.hidden[: BUCKET if graph else len(batch.input_ids)]
        hybrid = self.kit.HybridLinearAttnBackend(Mock(), backend, full_attn_layers=[])
        with self.kit.forward_context(self.kit.ForwardContext(attn_backend=hybrid)):
            out = self.layer(hidden_states=hidden, positions=None, forward_batch=batch, zero_allocator=None)
        return out, cache.temporal.clone()


@pytest.fixture
def make_server(host):
    with contextlib.ExitStack() as stack:

        def make(model="kimi_linear", heads=1, dtype=torch.float32, radix=False):
            server = Server(host, model, heads, dtype, radix)
            stack.callback(server.runner._server_args_override.restore)
            return server

        yield make


@pytest.fixture
def chunk_kda(monkeypatch):
    monkeypatch.setattr(plugin, "chunk_kda", spy := Mock(wraps=plugin.chunk_kda))
    return spy


@pytest.mark.parametrize(
    ("model", "radix", "graph"),
    [("kimi_linear", False, False), ("kimi_k3", True, False), ("glm", True, True), ("bailing", False, True)],
)
def test_a_layer_gives_the_stock_output_states_and_snapshots(
    model, radix, graph, make_server, load_plugins, chunk_kda, monkeypatch
):
    # The stock kernel rounds some operands to bfloat16, which the interpreter cannot multiply: keep float32.
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    monkeypatch.setattr(builder, "get_bf16_ty", builder.get_float_ty)
    server = make_server(model, radix=radix)
    load_plugins(opt_in=False)
    want_out, want_pool = server.forward(server.build_backend(), graph)
    assert not chunk_kda.called

    load_plugins(opt_in=True)
    out, pool = server.forward(server.build_backend(), graph)
    assert chunk_kda.call_count == 1
    assert_close(out, want_out, TOLERANCE[torch.float32], head_axis=1)
    assert_close(pool, want_pool, TOLERANCE[torch.float32], head_axis=0)  # slot by slot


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
    out, _ = server.forward(server.build_backend(), mode="DECODE")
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
    monkeypatch.setattr(plugin.EXTEND.path, extend)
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
