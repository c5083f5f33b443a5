"""Random models of four layers, with the real geometry of their linear attention, and float32 references."""

import abc
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kda.api import chunk_kda
from tilewright.short_conv.api import causal_conv1d

VOCABULARY, LINEAR_LAYERS, EPSILON, TAPS = 4096, 3, 1e-5, 4
Weights = dict[str, Tensor]


class Geometry(NamedTuple):
    hidden: int = 2304
    heads: int = 32
    dim: int = 128


class RandomModel(abc.ABC):
    """Three layers of linear attention, and one of full attention."""

    config: dict[str, Any]
    weights: Weights
    """They are in float32, and bfloat16 holds each exactly."""

    @abc.abstractmethod
    def log_probabilities(self, tokens: list[int]) -> Tensor:
        """[T, VOCABULARY], in float32 throughout."""

    def save(self, folder: Path) -> None:
        from safetensors.torch import save_file
        from tokenizers import Tokenizer, models

        save_file(
            {name: x.bfloat16().cpu() for name, x in self.weights.items()}, folder / "model.safetensors"
        )
        (folder / "config.json").write_text(json.dumps(self.config | {"dtype": "bfloat16"}))
        Tokenizer(models.WordLevel({f"t{n}": n for n in range(VOCABULARY)}, "t0")).save(
            f"{folder}/tokenizer.json"
        )
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def random_weights(shapes: dict[str, tuple[int, ...]], device: torch.device, norm_weight: float) -> Weights:
    """Gates range from ones that forget at once to ones that keep a state for a thousand tokens."""
    generator = torch.Generator(device).manual_seed(0)

    def make(name: str, shape: tuple[int, ...]) -> Tensor:
        normal = torch.randn(shape, generator=generator, device=device)
        if name.endswith("A_log"):
            return torch.linspace(math.log(0.2), math.log(200), shape[0], device=device)
        if name.endswith("dt_bias"):
            return (10 ** (-3 + 2.5 * torch.special.ndtr(normal))).expm1().log()
        if len(shape) == 1:
            return normal / 10 + (1 if "attn.norm" in name else norm_weight)
        return normal * (0.5 if "embed" in name else (2 if "lm_head" in name else 1) / math.sqrt(shape[-1]))

    return {name: make(name, shape).bfloat16().float() for name, shape in shapes.items()}


class Qwen(RandomModel):
    """Qwen3.5, whose reference is transformers' class."""

    def __init__(self, device: torch.device, size: Geometry) -> None:
        from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

        config = Qwen3_5TextConfig(
            architectures=["Qwen3_5ForCausalLM"],
            vocab_size=VOCABULARY,
            hidden_size=size.hidden,
            intermediate_size=2 * size.hidden,
            num_hidden_layers=LINEAR_LAYERS + 1,
            num_attention_heads=size.heads // 2,
            num_key_value_heads=max(size.heads // 8, 1),
            head_dim=2 * size.dim,
            linear_num_key_heads=size.heads // 2,
            linear_num_value_heads=size.heads,
            linear_key_head_dim=size.dim,
            linear_value_head_dim=size.dim,
            tie_word_embeddings=False,
        )
        with device:
            self.module = Qwen3_5ForCausalLM(config).eval()
        shapes = {name: x.shape for name, x in self.module.state_dict().items()}
        self.config, self.weights = (
            config.to_dict(),
            random_weights(shapes, device, norm_weight=0),
        )  # it adds 1
        self.module.load_state_dict(self.weights, assign=True)

    @torch.inference_mode()
    def log_probabilities(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor([tokens], device=self.module.device)
        return self.module(ids, use_cache=False).logits[0].log_softmax(-1)


class Kimi(RandomModel):
    """Kimi-Linear, or with `lower_bound` Kimi K3's layer, which transformers does not have."""

    LATENT, SHARED = 512, 64
    """The sizes of latent attention's compressed keys, and of the part of a key that all heads share."""

    def __init__(self, device: torch.device, size: Geometry, lower_bound: float | None = None) -> None:
        self.size, self.lower_bound = size, lower_bound
        shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (size.hidden,)}
        shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (VOCABULARY, size.hidden))
        for n in range(LINEAR_LAYERS + 1):
            shapes |= {f"model.layers.{n}.{name}": x for name, x in self._shapes(n < LINEAR_LAYERS).items()}
        self.weights = random_weights(shapes, device, norm_weight=1)
        linear = {"kda_layers": [*range(1, LINEAR_LAYERS + 1)], "full_attn_layers": [LINEAR_LAYERS + 1]}
        linear_sizes = {"num_heads": size.heads, "head_dim": size.dim, "short_conv_kernel_size": TAPS}
        gate = {"use_full_rank_gate": True, "gate_lower_bound": lower_bound} if lower_bound else {}
        self.config = {
            "architectures": ["KimiLinearForCausalLM"],
            "model_type": "kimi_linear",
            "vocab_size": VOCABULARY,
            "hidden_size": size.hidden,
            "intermediate_size": 2 * size.hidden,
            "num_hidden_layers": LINEAR_LAYERS + 1,
            "num_attention_heads": size.heads,
            "kv_lora_rank": self.LATENT,
            "qk_nope_head_dim": size.dim,
            "qk_rope_head_dim": self.SHARED,
            "v_head_dim": size.dim,
            "mla_use_nope": True,
            "rms_norm_eps": EPSILON,
            "max_position_embeddings": 16384,
            "linear_attn_config": linear | linear_sizes | gate,
        }

    def _shapes(self, is_linear: bool) -> dict[str, tuple[int, ...]]:
        hidden, heads, dim = self.size
        width = heads * dim
        mixer: dict[str, tuple[int, ...]] = {"o_proj": (hidden, width)}
        if is_linear:
            mixer |= {f"{x}_proj": (width, hidden) for x in "qkv"} | {"b_proj": (heads, hidden)}
            mixer |= {f"{x}_conv1d": (width, 1, TAPS) for x in "qkv"} | {"o_norm": (dim,)}
            for x in "f" if self.lower_bound else "fg":
                mixer |= {f"{x}_a_proj": (dim, hidden), f"{x}_b_proj": (width, dim)}
            mixer |= {"g_proj": (width, hidden)} if self.lower_bound else {}
        else:
            mixer |= {"q_proj": (heads * (dim + self.SHARED), hidden), "kv_a_layernorm": (self.LATENT,)}
            mixer |= {"kv_a_proj_with_mqa": (self.LATENT + self.SHARED, hidden)}
            mixer |= {"kv_b_proj": (2 * width, self.LATENT)}
        layer = {f"self_attn.{name}": x for name, x in mixer.items()} | {
            "mlp.down_proj": (hidden, 2 * hidden)
        }
        layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (2 * hidden, hidden))
        layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
        gates = {"self_attn.A_log": (heads,), "self_attn.dt_bias": (width,)} if is_linear else {}
        return {f"{name}.weight": x for name, x in layer.items()} | gates

    @torch.inference_mode()
    def log_probabilities(self, tokens: list[int]) -> Tensor:
        x = self.weights["model.embed_tokens.weight"][tokens]
        for n in range(LINEAR_LAYERS + 1):
            prefix = f"model.layers.{n}."
            own = (
                (name.removeprefix(prefix), y) for name, y in self.weights.items() if name.startswith(prefix)
            )
            w = {name.removeprefix("self_attn.").removesuffix(".weight"): y for name, y in own}
            mix = self._kda if n < LINEAR_LAYERS else self._latent_attention
            x = x + mix(_norm(x, w["input_layernorm"]), w).flatten(1) @ w["o_proj"].T
            y = _norm(x, w["post_attention_layernorm"])
            x = x + (F.silu(y @ w["mlp.gate_proj"].T) * (y @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T
        return (_norm(x, self.weights["model.norm.weight"]) @ self.weights["lm_head.weight"].T).log_softmax(
            -1
        )

    def _kda(self, x: Tensor, w: Weights) -> Tensor:
        """It runs on the `torch` backend, which shares no code with the kernels."""
        convolve = functools.partial(causal_conv1d, activation="silu", backend="torch")
        q, k, v = (convolve(x[None] @ w[f"{y}_proj"].T, w[f"{y}_conv1d"])[0] for y in "qkv")
        g = x[None] @ w["f_a_proj"].T @ w["f_b_proj"].T
        q, k, v, g = (y.unflatten(-1, self.size[1:]) for y in (q, k, v, g))
        out, _ = chunk_kda(
            *(q, k, v, g, x[None] @ w["b_proj"].T),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            A_log=w["A_log"],
            dt_bias=w["dt_bias"],
            lower_bound=self.lower_bound,
            backend="torch",
        )
        gate = x @ w["g_proj"].T if self.lower_bound else x @ w["g_a_proj"].T @ w["g_b_proj"].T
        return _norm(out[0], w["o_norm"]) * gate.view_as(out[0]).sigmoid()

    def _latent_attention(self, x: Tensor, w: Weights) -> Tensor:
        q = (x @ w["q_proj"].T).unflatten(-1, (self.size.heads, -1))
        latent, shared = (x @ w["kv_a_proj_with_mqa"].T).split([self.LATENT, self.SHARED], -1)
        keys_and_values = _norm(latent, w["kv_a_layernorm"]) @ w["kv_b_proj"].T
        k, v = keys_and_values.unflatten(-1, (self.size.heads, -1)).chunk(2, -1)
        k = torch.cat([k, shared[:, None].expand(-1, self.size.heads, -1)], -1)
        q, k, v = (y.transpose(0, 1)[None] for y in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)[0].transpose(0, 1)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, EPSILON)


MODELS: dict[str, Callable[..., RandomModel]] = {
    "kimi-linear": functools.partial(Kimi, size=Geometry()),
    "kimi-k3": functools.partial(Kimi, size=Geometry(), lower_bound=-5.0),
    "qwen3.5": functools.partial(Qwen, size=Geometry()),
}
