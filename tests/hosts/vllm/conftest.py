"""vLLM on a CPU, with its Triton kernels in the interpreter. `install-vllm` installs what this needs."""

import importlib
import importlib.util
import itertools
import logging
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.hosts.vllm.engine import ENVIRONMENT, HEADS, MODULES
from tilewright.integrations import vllm as plugin
from tilewright.runtime.log import announce, logger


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
        patch.setattr(current_platform, "is_cuda_alike", lambda: True)
        patch.setattr(current_platform, "current_device", lambda: "cpu")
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
    for name, layer in plugin.LAYERS.items():
        seams = filter(None, (layer.kernel.seam, layer.chooser))
        changed += [(importlib.import_module(x.module), x.name) for x in seams]
        changed.append((getattr(sys.modules[layer.entry.module], name), "__init__"))
    for owner, name in changed:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setenv("VLLM_PLUGINS", "tilewright")

    def load(switch="1", cores=True):
        for name, layer in plugin.LAYERS.items():
            monkeypatch.setitem(plugin.LAYERS, name, layer if cores else layer._replace(core=None))
        monkeypatch.setenv("TILEWRIGHT_VLLM", switch)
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
