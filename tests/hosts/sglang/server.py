"""One real layer with its backend and its pools, on the runner from SGLang's own test kit."""

import importlib
import importlib.util
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.integrations.test_sglang_calls import (
    BUCKET,
    LENGTHS,
    SLOT_OF,
    SLOTS,
)

NEEDS_SGLANG = [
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


def make_layer(model, heads, dim):
    bound = None if model == "kimi_linear" else -5.0
    sizes = {"head_dim": dim, "num_heads": heads, "short_conv_kernel_size": 2}
    linear = sizes | {"kda_layers": [1], "full_attn_layers": [], "gate_lower_bound": bound}
    config = srt("configs.kimi_linear").KimiLinearConfig(
        linear_attn_config=linear | {"use_full_rank_gate": model == "kimi_k3"},
        dtype=torch.get_default_dtype(),
    )
    if model == "bailing":
        gate = {"no_kda_lora": True, "kda_safe_gate": True, "kda_lower_bound": bound}
        config = SimpleNamespace(**sizes, **gate, num_attention_heads=heads, v_head_dim=dim)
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

    family = "KDA"

    def __init__(self, kit, model, heads, dtype, radix, dim):
        self.kit, self.radix, self.heads = kit, radix, heads
        self.runner = self.from_kit("Mock{}ModelRunner")(
            case=self.describe(),
            model_config=self.from_kit("Tiny{}ModelConfig")(
                num_heads=heads, head_dim=dim, context_len=BUCKET
            ),
            dtype=dtype,
            device="cpu",
            max_context_len=BUCKET,
            head_dim=dim,
            head_k_dim=dim,
            head_v_dim=dim,
            runner_batch_size=SLOTS - 1,
        )
        torch.manual_seed(0)
        with srt("model_loader.utils").set_default_torch_dtype(dtype):
            self.layer = self.make_layer(model, dim)
        self.hidden = torch.randn(BUCKET, HIDDEN, dtype=dtype)

    def from_kit(self, name):
        return getattr(self.kit, name.format(self.family))

    def make_layer(self, model, dim):
        return make_layer(model, self.heads, dim)

    def describe(self, mode="EXTEND"):
        mode = self.kit.ForwardMode[mode]
        return self.kit.KDAAttentionCase("", "triton", mode, self.heads, self.heads, 1, PREFIXES, LENGTHS)

    def build_backend(self, prefill="triton", backend_class=None):
        utils = srt("layers.attention.linear.utils")
        choice = utils.LinearAttnBackends(*map(utils.LinearAttnKernelBackend, ["triton", prefill, "triton"]))
        create = srt("layers.attention.attention_registry")._create_linear_attention_backend
        with self.kit.get_model().override(linear_attn_backends=choice):
            return create(self.runner, backend_class or self.from_kit("{}AttnBackend"))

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
        """The layer's output, and both pools after it. Every run starts from the same states."""
        cache, batch = backend.state_layer_cache(0), self.make_batch(mode)
        for pool in (cache.temporal, cache.conv[0]):
            pool.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
        if graph:
            assert self.family == "GDN" or backend.supports_prefill_graph_extend()  # that one asks for CUDA
            batch.extend_num_tokens = BUCKET
            with srt("runtime_context").get_exec().mamba.override(enable_mamba_extra_buffer=self.radix):
                backend.init_prefill_graph_metadata(batch)
        else:
            backend.init_forward_metadata(batch)
        hidden = self.hidden[: BUCKET if graph else len(batch.input_ids)]
        hybrid = self.kit.HybridLinearAttnBackend(Mock(), backend, full_attn_layers=[])
        with self.kit.forward_context(self.kit.ForwardContext(attn_backend=hybrid)):
            out = self.layer(hidden_states=hidden, positions=None, forward_batch=batch, zero_allocator=None)
        return out, cache.temporal.clone(), cache.conv[0].clone()


class GdnServer(Server):
    """Gated DeltaNet, with two value heads for each of q and k. Its projections are slices, as Qwen's are."""

    family = "GDN"

    def __init__(self, kit, *options):
        super().__init__(importlib.import_module(kit.__name__.replace("kda", "gdn")), *options)

    def describe(self, mode="EXTEND"):
        mode = self.kit.ForwardMode[mode]
        return self.kit.GDNAttentionCase("", "triton", mode, self.heads, 2 * self.heads, 1, PREFIXES, LENGTHS)

    def make_layer(self, model, dim):
        heads = 2 * self.heads
        sizes = [2 * heads * dim, heads, heads]
        attention = srt("layers.radix_linear_attention").RadixLinearAttention(
            *(0, self.heads, self.heads, heads, dim, dim, dim),
            conv_weights=torch.randn(sizes[0], 2),
            A_log=torch.nn.Parameter(torch.randn(heads, dtype=torch.float32)),
            dt_bias=torch.nn.Parameter(torch.randn(heads) - 5),
        )
        weight = 0.3 * torch.randn(HIDDEN, sum(sizes))

        def layer(hidden_states, forward_batch, **unused):
            mixed_qkv, a, b = (hidden_states @ weight).split(sizes, dim=1)
            return attention(forward_batch, mixed_qkv=mixed_qkv.contiguous(), a=a, b=b).flatten(2)[0]

        return layer
