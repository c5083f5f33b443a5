"""Runs the encoders and decoders of known vocoders on Tilewright."""

from typing import Any

import torch
from torch import nn

from tilewright.integrations.hosts import replace_forward, replace_method, stock_class
from tilewright.integrations.vocoders.models import HIFT, is_network, layers_of
from tilewright.integrations.vocoders.prepared import prepared
from tilewright.runtime.compat import constant_to_dynamo
from tilewright.runtime.device import describe_device
from tilewright.runtime.log import logger
from tilewright.runtime.modes import wants_gradient
from tilewright.vocoder.fusion import fused_convolutions


def accelerate_vocoders(model: nn.Module) -> int:
    """Returns the number of encoders and decoders."""
    networks = {name: module for name, module in model.named_modules() if is_network(module)}
    for name, network in networks.items():
        if type(network).__name__ == HIFT:
            replace_method(network, "decode", _decode)
        else:
            replace_forward(network, _forward)
        _report(name or type(network).__name__, network)
    return len(networks)


def _report(name: str, network: nn.Module) -> None:
    fused = set(fused_convolutions(layers_of(network)))
    convolutions = nn.Conv1d | nn.ConvTranspose1d
    left = [path for path, x in network.named_modules() if isinstance(x, convolutions) and x not in fused]
    summary = f"{name}: {len(fused)} of {len(fused) + len(left)} convolutions are fused"
    if len(left) > len(fused):
        logger.warning("%s. The rest, such as %s, are in hooked or replaced layers", summary, left[0])
    else:
        logger.info("%s%s", summary, f", and these are not: {', '.join(left)}" if left else "")


def _forward(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Each package has its own name for the one input."""
    inputs = [*args, *kwargs.values()]
    if len(inputs) == 1 and _is_faster(network, inputs):
        return prepared(network)(inputs[0]).contiguous()
    return stock_class(network).forward(network, *args, **kwargs)


def _decode(hift: Any, x: torch.Tensor, s: torch.Tensor) -> Any:
    """HiFT's network lies between two Fourier transforms, which stay its own."""
    if not _is_faster(hift, [x, s]):
        return stock_class(hift).decode(hift, x, s)
    spectrum = prepared(hift)(x, torch.cat(hift._stft(s.squeeze(1)), dim=1))
    log_magnitude, phase = spectrum.chunk(2, dim=1)
    return hift._istft(log_magnitude.exp(), phase.sin()).clamp(-hift.audio_limit, hift.audio_limit)


def _is_faster(network: nn.Module, inputs: list[Any]) -> bool:
    """Without kernels to fuse into, and for the backward pass, the stock code is the faster one."""
    trains = torch.is_grad_enabled() and wants_gradient([*inputs, *network.parameters()])
    return not trains and _has_kernels(inputs[0].device, inputs[0].dtype)


@constant_to_dynamo
def _has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and describe_device(device).why_no_portable_kernels() is None
