"""What stands in for vLLM's engine: it builds one real layer, profiles it, and hands it batches."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.integrations.test_vllm_calls import (
    LAYER_CLASSES,
)
from tests.support.cases import assert_close

NEEDS_VLLM = [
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
    "qwen": "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn",
}
KDA_MODELS = list(LAYER_CLASSES)
CLASSES = LAYER_CLASSES | {"qwen": "QwenGatedDeltaNetAttention"}
HIDDEN, HEADS, DIM = 32, 2, 32
SLOTS, PAGE_BYTES = 8, 1 << 20
PREFIX = "model.layers.0.self_attn"


@contextlib.contextmanager
def build(model, dtype=torch.float16, dim=DIM, backend="auto", state_dtype="auto", drafts=0, **config):
    """One layer, in the context that it needs. Float16, since the interpreter cannot multiply bfloat16."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.config.device import DeviceConfig
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker import workspace

    chosen = {"gdn_prefill_backend" if model == "qwen" else "kda_prefill_backend": backend}
    engine = VllmConfig(device_config=DeviceConfig("cpu"), additional_config=chosen)
    config = model_config(model, dim, **config)
    engine.model_config = SimpleNamespace(dtype=dtype, hf_text_config=config)
    engine.speculative_config = SimpleNamespace(num_speculative_tokens=drafts) if drafts else None
    engine.cache_config.enable_prefix_caching = True
    engine.cache_config.mamba_ssm_cache_dtype = state_dtype
    engine.scheduler_config.max_num_seqs = SLOTS
    layer_class = getattr(sys.modules[MODULES[model]], CLASSES[model])
    # A new workspace, or the stock layer's checkpoint would still lie where the plugin's is looked for.
    new_workspace = mock.patch.object(workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu")))
    with new_workspace, set_current_vllm_config(engine), set_default_torch_dtype(dtype):
        if model == "bailing":
            layer = layer_class(config, None, 0, PREFIX, engine.model_config, engine.cache_config)
        else:
            layer = layer_class(config, engine, PREFIX)
        torch.manual_seed(0)
        for parameter in layer.parameters():
            parameter.data.normal_(std=0.2)
        layer.dt_bias.data.uniform_(-7, -1)  # slow enough that an initial state outlives its sequence
        yield layer


def model_config(model, dim, heads=HEADS, hidden_act="silu", **more):
    kimi = {"head_dim": dim, "num_heads": heads, "short_conv_kernel_size": 4}
    own = {
        "kimi_linear": {"linear_attn_config": kimi},
        "kimi_k3": {"linear_attn_config": kimi | {"use_full_rank_gate": True, "gate_lower_bound": -5.0}},
        "glm": {
            "linear_head_dim": dim,
            "linear_num_heads": heads,
            "linear_conv_kernel_dim": 4,
            "linear_lower_bound": -5.0,
        },
        "qwen": {
            "linear_key_head_dim": dim,
            "linear_value_head_dim": dim,
            "linear_num_key_heads": heads // 2,
            "linear_num_value_heads": heads,
            "linear_conv_kernel_dim": 4,
        },
        "bailing": {
            "head_dim": dim,
            "num_attention_heads": heads,
            "short_conv_kernel_size": 4,
            "no_kda_lora": True,
        },
    }
    return SimpleNamespace(hidden_size=HIDDEN, hidden_act=hidden_act, rms_norm_eps=1e-5, **own[model], **more)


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
        non_spec_state_indices_tensor=ints([3, 0], [1, 0], [4, 0])[:, 0],
        checkpoint=MambaPrefillCheckpointMetadata(ints(0, 64, 0), ints(0, 5, 0)),
        prefill_query_start_loc=starts[1:] - 1,  # Gated DeltaNet runs the decode apart
        prefill_state_indices=ints(1, 4),
        prefill_has_initial_state=torch.tensor([True, False]),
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
def step(layer, batch, rows=None):
    """The layer's output for a batch, or with None for a profiling run."""
    from vllm.forward_context import ForwardContext, override_forward_context

    hidden = torch.randn(rows or batch.num_actual_tokens, HIDDEN, generator=torch.Generator().manual_seed(0))
    with override_forward_context(ForwardContext({PREFIX: layer}, batch and {PREFIX: batch}, {})):
        if type(layer).__name__ == CLASSES["bailing"]:
            layer(hidden, None, out := torch.empty_like(hidden))
            return out
        return layer(hidden) if type(layer).__name__ == CLASSES["qwen"] else layer(hidden, None)


def start(layer, tokens=20):
    """Profiles the layer, and only then gives it a cache, as the engine does."""
    from vllm.v1.worker.workspace import current_workspace_manager

    step(layer, None, tokens)
    current_workspace_manager().lock()
    layer.bind_kv_cache(torch.zeros(SLOTS, 1, 1, PAGE_BYTES, dtype=torch.int8))
    for pool in layer.kv_cache:
        pool.copy_(0.1 * torch.randn(pool.shape, generator=torch.Generator().manual_seed(0)))


def serve(model, batch, padding=6, **options):
    """The layer's output, and afterwards its pools: the convolution's and the delta rule's."""
    with build(model, **options) as layer:
        start(layer)
        metadata = batch()
        tokens = metadata.num_actual_tokens
        return step(layer, metadata, tokens + padding)[:tokens], *layer.kv_cache  # a graph pads the rows


serve_stock = functools.cache(serve)
"""For calls before the plugin is loaded. The interpreter takes seconds for each."""


def assert_as_stock(got, want):
    (out, windows, states), (want_out, want_windows, want_states) = got, want
    assert_close(out, want_out, 5e-3, head_axis=0)
    assert torch.equal(windows, want_windows)
    assert_close(states, want_states, 1e-2 if states.dtype == torch.bfloat16 else 5e-3, head_axis=0)
