"""The vocoders that `tw.accelerate` knows: the layers that each of their classes applies in turn."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.activations.anti_aliased.problem import TAPS
from tilewright.vocoder.layers import (
    Added,
    AntiAliased,
    Averaged,
    CroppingUnit,
    Layer,
    NoiseUnit,
    Padded,
    ResidualUnit,
    SnakeOf,
)
from tilewright.vocoder.modules import is_untouched

Rule = Callable[[Any], list[Layer]]
HIFT = "HiFTGenerator"
_TANH, _CLAMP = nn.Tanh(), functools.partial(torch.clamp, min=-1, max=1)


def _in_turn(*names: str) -> Rule:
    return lambda module: [layer for name in names for layer in _flatten(getattr(module, name))]


def _snake(module: Any) -> list[Layer]:
    return [SnakeOf(module)]


def _unit(children: Callable[[Any], Any]) -> Rule:
    def rule(module: Any) -> list[Layer]:
        parts = [_flatten(child) for child in children(module)]
        is_plain = len(parts) == 4 and all(len(part) == 1 for part in parts)
        return [CroppingUnit(*(part[0] for part in parts)) if is_plain else module]

    return rule


_named_unit = _unit(lambda x: (x.snake1, x.conv1, x.snake2, x.conv2))
_sequential_unit = _unit(lambda x: x.block if _is_list(x.block) else ())


def _code2wav(model: Any) -> list[Layer]:
    parts = model.config, model.code_embedding, model.code_offset, model.pre_transformer
    return [functools.partial(_embed_codes, *parts), *_in_turn("upsample", "decoder")(model), _CLAMP]


def _embed_codes(config: Any, embedding: Any, offsets: Tensor, transformer: Any, codes: Tensor) -> Any:
    if codes.shape[1] != config.num_quantizers:
        raise ValueError(f"codes must be [B, {config.num_quantizers}, T], got {list(codes.shape)}")
    return transformer(inputs_embeds=embedding(codes + offsets).mean(1)).last_hidden_state.mT


def _units(activations: Callable[[Any], tuple[Any, Any]]) -> Rule:
    """HiFi-GAN's block. `activations` gives those before its first convolutions, and before its second."""

    def rule(block: Any) -> list[Layer]:
        first, second = activations(block)
        units = zip(first, block.convs1, second, block.convs2, strict=True)
        return [ResidualUnit(_flatten(a)[0], conv1, _flatten(b)[0], conv2) for a, conv1, b, conv2 in units]

    return rule


def _branches(model: Any, stage: int) -> Averaged:
    blocks = range(stage * model.num_kernels, (stage + 1) * model.num_kernels)
    return Averaged([_flatten(model.resblocks[n]) for n in blocks])


def _anti_aliased(module: Any) -> list[Layer]:
    up, down, [snake] = module.upsample, module.downsample.lowpass, _flatten(module.act)
    form = up.ratio, up.kernel_size, down.stride, down.kernel_size, down.padding, down.padding_mode
    parts = up, module.downsample, down, module.act
    if (
        form == (2, TAPS, 2, TAPS, True, "replicate")
        and isinstance(snake, SnakeOf)
        and all(map(is_untouched, parts))
    ):
        return [AntiAliased(snake, up.filter, down.filter)]
    return [module]


def _bigvgan(model: Any) -> list[Layer]:
    stages = [layer for n, up in enumerate(model.ups) for layer in (*up, _branches(model, n))]
    limit = _TANH if model.use_tanh_at_final else _CLAMP
    return [model.conv_pre, *stages, *_flatten(model.activation_post), model.conv_post, limit]


def _hift(model: Any) -> list[Layer]:
    """From the mel spectrogram to the output's spectrum. The side input is the spectrum of the excitation."""
    layers: list[Layer] = [model.conv_pre]
    for n, up in enumerate(model.ups):
        layers += [nn.LeakyReLU(model.lrelu_slope), up, *[model.reflection_pad] * (n == len(model.ups) - 1)]
        excitation = [model.source_downs[n], *_flatten(model.source_resblocks[n])]
        layers += [Added(excitation), _branches(model, n)]
    return [*layers, nn.LeakyReLU(), model.conv_post]


def _named_codec(prefix: str, *ending: str) -> dict[str, Rule]:
    return {
        f"{prefix}Encoder": _in_turn("conv1", "block", "snake1", "conv2"),
        f"{prefix}EncoderBlock": _in_turn("res_unit1", "res_unit2", "res_unit3", "snake1", "conv1"),
        f"{prefix}Decoder": _in_turn("conv1", "block", "snake1", "conv2", *ending),
        f"{prefix}DecoderBlock": _in_turn("snake1", "conv_t1", "res_unit1", "res_unit2", "res_unit3"),
        f"{prefix}ResidualUnit": _named_unit,
        "Snake1d": _snake,
    }


_SEQUENTIAL_CODEC = {
    "Encoder": _in_turn("block"),
    "EncoderBlock": _in_turn("block"),
    "Decoder": _in_turn("model"),
    "DecoderBlock": _in_turn("block"),
    "ResidualUnit": _sequential_unit,
    "Snake1d": _snake,
}

RULES: dict[str, dict[str, Rule]] = {
    "transformers.models.dac.modeling_dac": _named_codec("Dac", "tanh"),
    "diffusers.models.autoencoders.autoencoder_oobleck": _named_codec("Oobleck"),
    "dac.model.dac": _SEQUENTIAL_CODEC,
    "dac.nn.layers": {"Snake1d": _snake},
    "snac.layers": _SEQUENTIAL_CODEC | {"NoiseBlock": lambda x: [NoiseUnit(x.linear)]},
    "bigvgan.bigvgan": {
        "BigVGAN": _bigvgan,
        "AMPBlock1": _units(lambda x: (list(x.activations)[::2], list(x.activations)[1::2])),
    },
    "bigvgan.alias_free_activation.torch.act": {"Activation1d": _anti_aliased},
    "bigvgan.activations": {"Snake": _snake, "SnakeBeta": _snake},
    "chatterbox.models.s3gen.hifigan": {
        HIFT: _hift,
        "ResBlock": _units(lambda x: (x.activations1, x.activations2)),
        "Snake": _snake,
    },
    "transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe": {
        "Qwen3OmniMoeCode2Wav": _code2wav,
        "Qwen3OmniMoeCode2WavDecoderBlock": _in_turn("block"),
        "Qwen3OmniMoeCode2WavDecoderResidualUnit": _unit(lambda x: (x.act1, x.conv1, x.act2, x.conv2)),
        "Qwen3OmniMoeSnakeBeta": lambda x: [SnakeOf(x, logscale=True)],
        "Qwen3OmniMoeCausalConvNet": lambda x: [Padded(x, x.conv, x.padding, 0) if x.stride == 1 else x],
        "Qwen3OmniMoeCausalTransConvNet": lambda x: [Padded(x, x.conv, x.left_pad, x.right_pad)],
    },
}
"""By the Python module that defines a class, and its name."""
WHOLE_NETWORKS = ("Encoder", "Decoder", "Code2Wav", "BigVGAN", HIFT)
"""How the names of the classes end whose `forward` is replaced, or in HiFT `decode`."""


def is_network(module: nn.Module) -> bool:
    return _rule(module) is not None and type(module).__name__.endswith(WHOLE_NETWORKS)


def layers_of(network: nn.Module) -> list[Layer]:
    return RULES[type(network).__module__][type(network).__name__](network)


def _flatten(module: Any) -> list[Any]:
    """A module that someone has replaced or hooked stays whole, and is called."""
    if _is_list(module):
        return [layer for child in module for layer in _flatten(child)]
    rule = _rule(module)
    return rule(module) if rule is not None and is_untouched(module) else [module]


def _is_list(module: Any) -> bool:
    return isinstance(module, nn.ModuleList) or (type(module) is nn.Sequential and is_untouched(module))


def _rule(module: nn.Module) -> Rule | None:
    return RULES.get(type(module).__module__, {}).get(type(module).__name__)
