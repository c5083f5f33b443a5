"""SGLang on a CPU, with its Triton kernels in the interpreter. `install-sglang` installs what this needs."""

import contextlib
import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.hosts.sglang.server import DIM, VISION_OPERATORS, GdnServer, Server, srt
from tests.integrations.test_sglang_calls import (
    BUCKET_SEQUENCES,
)
from tilewright.integrations import sglang as plugin
from tilewright.integrations.sglang import kernels
from tilewright.runtime.log import announce

CONVOLUTION = "sglang.kernels.ops.mamba.causal_conv1d_triton"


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
    patch.setattr(f"{fla}.utils.custom_device_ctx", contextlib.nullcontext)
    patch.setattr(f"{fla}.chunk_delta_h.range", count_in_tensors, raising=False)


class NoConvolution:
    """Interpreting the real kernel would double this file's time. Its launcher still lays out q, k and v."""

    def __init__(self, real):
        self.real = real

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
        conv = importlib.import_module(CONVOLUTION)
        patch.setattr(conv, "_causal_conv1d_fwd_kernel", NoConvolution(conv._causal_conv1d_fwd_kernel))
        kit = importlib.import_module("sglang.test.kits.attention_unittest.attention_methods.kda_attention")
        ranks = {"tp_size": 1, "tp_rank": 0, "attn_tp_size": 1, "attn_tp_rank": 0}
        alone = SimpleNamespace(world_size=1, rank_in_group=0)
        with kit.get_parallel().override(**ranks, tp_group=alone, attn_tp_group=alone):
            yield kit


@pytest.fixture
def real_convolution(host, monkeypatch):
    conv = sys.modules[CONVOLUTION]
    monkeypatch.setattr(conv, "_causal_conv1d_fwd_kernel", conv._causal_conv1d_fwd_kernel.real)


@pytest.fixture
def float32_operands(monkeypatch):
    """The stock kernels round some operands to bfloat16, which the interpreter cannot multiply."""
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    monkeypatch.setattr(builder, "get_bf16_ty", builder.get_float_ty)


@pytest.fixture
def load_plugins(host, monkeypatch):
    """Runs SGLang's loader as a fresh process would, with the switch on or off."""
    registry, plugins = srt("layers.attention.attention_registry"), srt("plugins")
    stock = registry._create_linear_attention_backend
    for seam in (*plugin.KDA.convolutions, *plugin.GDN.convolutions, plugin.SNAPSHOT_RULE):
        monkeypatch.setattr(seam.path, seam.resolve())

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


@pytest.fixture
def make_server(host):
    with contextlib.ExitStack() as stack:

        def make(model="kimi_linear", heads=1, dtype=torch.float32, radix=False, dim=DIM):
            server = (GdnServer if model == "qwen" else Server)(host, model, heads, dtype, radix, dim)
            stack.callback(server.runner._server_args_override.restore)
            return server

        yield make


@pytest.fixture
def chunk_kda(monkeypatch):
    monkeypatch.setattr(kernels, "chunk_kda", spy := Mock(wraps=kernels.chunk_kda))
    return spy
