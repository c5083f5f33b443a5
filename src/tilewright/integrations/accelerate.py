"""`tw.accelerate`: finds the layers of a model that Tilewright has kernels for."""

from typing import TypeVar

from torch import nn

from tilewright.integrations.transformers import accelerate_kda, is_kda_layer
from tilewright.integrations.transformers.experts import accelerate_experts, is_experts
from tilewright.integrations.transformers.quantized_experts import QuantizedExperts
from tilewright.integrations.vocoders import accelerate_vocoders
from tilewright.runtime.log import logger

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes a transformers model's delta-rule layers and experts, or a known vocoder, run on Tilewright.

    It changes the model in place, and returns it. Its weights and state dict stay as they are, and no other
    model changes. Experts and vocoders run the stock code in a call that needs gradients. A layer that does
    not look as expected stays as it is, with a warning.

    Raises:
        ValueError: The model has no layer that Tilewright knows. It is left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers, experts, coders = accelerate_kda(model), accelerate_experts(model), accelerate_vocoders(model)
    known = (is_kda_layer(x) or is_experts(x) or isinstance(x, QuantizedExperts) for x in model.modules())
    if not (coders or any(known)):
        raise ValueError(
            f"{type(model).__name__} has no layer that Tilewright knows, and is unchanged. It knows the KDA "
            "and Gated DeltaNet layers and the experts of transformers' own models, and the vocoders DAC, "
            "SNAC, Oobleck, Qwen3-Omni's code2wav, HiFT and BigVGAN. For code that calls FLA, see "
            "tilewright.integrations.fla; for another vocoder, tilewright.vocoder"
        )
    message = (
        "%s: %d delta-rule layers, %d layers of experts and %d audio encoders or decoders run on Tilewright"
    )
    logger.info(message, type(model).__name__, layers, experts, coders)
    return model
