"""Tiny transformers models with KDA or Gated DeltaNet layers, random weights and real gate magnitudes."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cases import DEVICE

transformers = pytest.importorskip("transformers")

SHARED = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mlp_layer_types": ["dense"] * 3,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
HEADS = {"linear_num_heads": 2, "linear_head_dim": 128}
TOLERANCE = 1e-4 if DEVICE == "cpu" else 5e-3  # on a GPU, the stock kernels multiply float32 in TF32


def kimi_linear():
    return transformers.KimiLinearForCausalLM(
        transformers.KimiLinearConfig(qk_rope_head_dim=16, **SHARED, **HEADS)
    )


def glm5_next():
    text = SHARED | HEADS | {"q_lora_rank": 32, "index_topk": 256, "index_head_dim": 16, "index_n_heads": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(config)


def bailing_hybrid():
    if not hasattr(transformers, "BailingHybridConfig"):
        pytest.skip("this transformers has no Bailing Hybrid")
    config = transformers.BailingHybridConfig(qk_rope_head_dim=16, num_mtp_layers=0, **SHARED)
    return transformers.BailingHybridForCausalLM(config)


def gdn_options(heads, value_heads, dims):
    common = {
        name: x for name, x in SHARED.items() if not name.endswith(("_rank", "_dim", "mlp_layer_types"))
    }
    sizes = {
        "num_key_heads": heads,
        "num_value_heads": value_heads,
        "key_head_dim": dims[0],
        "value_head_dim": dims[1],
    }
    return common | {f"linear_{name}": x for name, x in sizes.items()}


QWEN = gdn_options(2, 4, (128, 128)) | {"head_dim": 32}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}


def qwen3_next():
    return transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**QWEN, mlp_only_layers=[0, 1, 2]))


def qwen3_5():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.Qwen3_5Config(text_config=QWEN, vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def qwen3_5_moe():
    return transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**QWEN, **EXPERTS))


def olmo_hybrid():
    return transformers.OlmoHybridForCausalLM(transformers.OlmoHybridConfig(**gdn_options(2, 2, (96, 192))))


@torch.no_grad()
def stock_model(build=kimi_linear):
    """One head has Kimi-Linear's steepest gate, and another remembers the whole prompt."""
    torch.manual_seed(0)
    model = build().to(DEVICE).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.view(-1).copy_(torch.linspace(math.log(201), math.log(0.22), parameter.numel()))
        elif name.endswith("dt_bias"):
            parameter.normal_(-4, 3)
    return model


BUILDERS = [kimi_linear, glm5_next, bailing_hybrid, qwen3_next, qwen3_5, qwen3_5_moe, olmo_hybrid]
PROJECTIONS = [kimi_linear, qwen3_next, qwen3_5, olmo_hybrid]
"""A model for each way of making the convolution's inputs."""


def first_layer(model):
    return next(x for x in model.modules() if hasattr(x, "conv1d"))


def prompt(*shape):
    return torch.randint(3, 256, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def ops_of(call):
    """Every op that a call dispatches."""
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    with Listing():
        call()
    return seen
