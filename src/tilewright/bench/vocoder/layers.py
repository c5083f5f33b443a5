"""A vocoder's convolutions with Snake, in bf16, at the lengths that they have for ten seconds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench.report import OURS
from tilewright.conv.api import conv1d, conv_transpose1d
from tilewright.epilogues import ops
from tilewright.epilogues.api import epilogue

OURS_FIRST = "from channels-first"


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    taps: int
    samples: int
    dilation: int = 1
    stride: int = 1
    """A stride above 1 makes the layer a transposed convolution."""
    groups: int = 1
    residual: bool = False

    @property
    def options(self) -> dict[str, Any]:
        padding = self.stride // 2 if self.stride > 1 else self.dilation * (self.taps - 1) // 2
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}


LAYERS = {
    "768, k7": Layer(768, 768, 7, 6896),
    "384, k7, dilation 3": Layer(384, 384, 7, 55_168, dilation=3),
    "192, k7, dilation 9": Layer(192, 192, 7, 220_672, dilation=9),
    "96, k7": Layer(96, 96, 7, 441_344),
    "192, k1, residual": Layer(192, 192, 1, 220_672, residual=True),
    "768 to 384, transposed, k16, stride 8": Layer(768, 384, 16, 6896, stride=8),
    "128, depthwise k7, dilation 3": Layer(128, 128, 7, 120_832, dilation=3, groups=128),
}


def _stock_tail(y: Tensor, bias: Tensor, alpha: Tensor, skip: Tensor | None) -> Tensor:
    y = y + bias[:, None] if skip is None else y + bias[:, None] + skip
    return _stock_snake(y, alpha)


def _stock_snake(y: Tensor, alpha: Tensor) -> Tensor:
    return y + (alpha + 1e-9).reciprocal() * torch.sin(alpha * y).pow(2)


def layer_rivals(layer: Layer, device: torch.device) -> tuple[dict[str, Callable[[], Tensor]], Tensor]:
    """Returns each rival's call, in the memory layout that it has inside a model, and the float32 result."""
    transposed, options = layer.stride > 1, layer.options
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    first, second = (layer.inputs, layer.outputs) if transposed else (layer.outputs, layer.inputs)
    weight = normal(first, second // layer.groups, layer.taps) * (layer.taps * second / layer.groups) ** -0.5
    x, bias = normal(1, layer.inputs, layer.samples), normal(layer.outputs)
    alpha, skip = torch.rand_like(bias)[:, None] * 1.9 + 0.1, normal(x.shape) if layer.residual else None
    x_last, skip_last = x.mT.contiguous().mT, None if skip is None else skip.mT.contiguous().mT

    def stock(x: Tensor, weight: Tensor, bias: Tensor, alpha: Tensor, skip: Tensor | None) -> Tensor:
        y = (F.conv_transpose1d if transposed else F.conv1d)(x, weight, bias, **options)
        return _stock_snake(y if skip is None else y + skip, alpha)

    torch.compiler.reset()
    compiled, tail = (torch.compile(f, dynamic=False) for f in (stock, _stock_tail))
    weight_2d = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    planar: dict[str, Any] = {name: (int(name != "padding"), size) for name, size in options.items()}
    planar["groups"] = layer.groups

    def cudnn() -> Tensor:
        function = F.conv_transpose2d if transposed else F.conv2d
        y = function(x_last.mT[:, None].permute(0, 3, 1, 2), weight_2d, **planar)
        return tail(y[:, :, 0], bias, alpha, skip_last)

    def ours(x: Tensor, skip: Tensor | None) -> Callable[[], Tensor]:
        fused = _SNAKE.bind(alpha=alpha) if skip is None else _RESIDUAL_SNAKE.bind(alpha=alpha, skip=skip)
        return partial(conv_transpose1d if transposed else conv1d, x, weight, bias, **options, epilogue=fused)

    tensors = x, weight, bias, alpha, skip
    calls: dict[str, Callable[[], Tensor]] = {
        OURS: ours(x_last, skip_last),
        OURS_FIRST: ours(x, skip),
        "eager": partial(stock, *tensors),
    }
    calls |= {"compiled": partial(compiled, *tensors), "compiled tail": cudnn}
    return calls, stock(x.float(), weight.float(), bias.float(), alpha.float(), skip)


_SNAKE = epilogue(lambda acc, alpha: ops.snake(acc, alpha))
_RESIDUAL_SNAKE = epilogue(lambda acc, alpha, skip: ops.snake(acc + skip, alpha))
