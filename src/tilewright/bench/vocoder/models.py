"""Whole decoders in their published sizes, with random weights. Each needs its own package."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright.bench.report import OURS
from tilewright.integrations.accelerate import accelerate


class Decoder(NamedTuple):
    package: str
    build: Callable[[], nn.Module]
    channels: int
    frames: int
    """For ten seconds."""
    codes: int = 0
    """The size of its codebooks, if its input is codes."""
    source_hop: int = 0
    """The samples in a frame, if its entry is `decode`, which also takes a source signal."""


def _dac() -> Any:
    from transformers import DacConfig, DacModel

    return DacModel(DacConfig(sampling_rate=44_100)).decoder


def _snac() -> Any:
    from snac.layers import Decoder

    return Decoder(768, 1024, [8, 8, 4, 2], noise=True, depthwise=True, attn_window_size=None)


def _oobleck() -> Any:
    from diffusers import AutoencoderOobleck

    return AutoencoderOobleck().decoder


def _code2wav() -> Any:
    from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as qwen

    return qwen.Qwen3OmniMoeCode2Wav(qwen.Qwen3OmniMoeCode2WavConfig())


def _bigvgan() -> Any:
    from bigvgan import AttrDict, BigVGAN

    stages = {"upsample_rates": [4, 4, 2, 2, 2, 2], "upsample_kernel_sizes": [8, 8, 4, 4, 4, 4]}
    blocks = {
        "resblock": "1",
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    }
    form = {
        "num_mels": 100,
        "upsample_initial_channel": 1536,
        "activation": "snakebeta",
        "snake_logscale": True,
    }
    return BigVGAN(AttrDict(stages | blocks | form))


def _hift() -> Any:
    from chatterbox.models.s3gen.hifigan import HiFTGenerator

    source = {"source_resblock_kernel_sizes": [7, 7, 11], "source_resblock_dilation_sizes": [[1, 3, 5]] * 3}
    return HiFTGenerator(upsample_rates=[8, 5, 3], upsample_kernel_sizes=[16, 11, 7], **source)


DAC, SNAC, HIFT = "DAC 44 kHz", "SNAC 24 kHz", "HiFT 24 kHz"
DECODERS = {
    DAC: Decoder("transformers", _dac, 1024, 862),
    SNAC: Decoder("snac", _snac, 768, 468),
    "Oobleck 44 kHz": Decoder("diffusers", _oobleck, 64, 215),
    "Qwen3-Omni code2wav": Decoder("transformers", _code2wav, 16, 125, codes=2048),
    "BigVGAN 24 kHz": Decoder("bigvgan", _bigvgan, 100, 938),
    HIFT: Decoder("chatterbox", _hift, 80, 500, source_hop=480),
}
IN_BF16, IN_FLOAT32 = [name for name in DECODERS if name != HIFT], [DAC, SNAC, HIFT]
"""HiFT's Fourier transforms have no bf16, and they synchronise, so it fits in no graph either."""
WINDOW_FRAMES = 16
"""SNAC's frames in the 8,192 samples that Orpheus decodes at each step."""


def build(decoder: Decoder, device: torch.device) -> nn.Module:
    """Noise is muted, since each rival draws its own."""
    stock = decoder.build().to(device).eval().requires_grad_(False)
    for module in stock.modules():
        if type(module).__name__ == "NoiseBlock":
            module.get_parameter("linear.parametrizations.weight.original0").zero_()
    return stock


def make_inputs(decoder: Decoder, frames: int, device: torch.device) -> list[Tensor]:
    shape = 1, decoder.channels, frames
    if decoder.codes:
        return [torch.randint(decoder.codes, shape, device=device)]
    shapes = [shape, (1, 1, frames * decoder.source_hop)] if decoder.source_hop else [shape]
    return [torch.randn(x, device=device) for x in shapes]


def decoder_rivals(
    decoder: Decoder, frames: int, dtype: torch.dtype, device: torch.device
) -> tuple[dict[str, Callable[[], Tensor]], Tensor]:
    """Returns each rival's call, and the float32 result."""

    def entry(model: Any) -> Any:
        return model.decode if decoder.source_hop else model

    stock, inputs = build(decoder, device), make_inputs(decoder, frames, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        want = entry(stock)(*inputs)
    stock, inputs = stock.to(dtype), [x if decoder.codes else x.to(dtype) for x in inputs]
    torch.compiler.reset()
    rivals = {
        OURS: entry(accelerate(copy.deepcopy(stock))),
        "eager": entry(stock),
        "compiled": torch.compile(entry(stock), dynamic=False),
    }
    return {name: functools.partial(rival, *inputs) for name, rival in rivals.items()}, want
