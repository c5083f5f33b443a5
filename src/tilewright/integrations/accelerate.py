"""`tw.accelerate`: finds the layers of a model that Tilewright has kernels for."""

from typing import TypeVar

from torch import nn

from tilewright.integrations.transformers import accelerate_kda, is_kda_layer
from tilewright.integrations.vocoders import accelerate_vocoders
from tilewright.runtime.log import logger

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes a transformers model's KDA or Gated DeltaNet layers, or a known vocoder, run on Tilewright.

    It changes the model in place, and returns it. Its weights and state dict stay as they are, and no other
    model changes. A vocoder's call that needs gradients runs the stock code. A layer that does not look as
    expected stays as it is, with a warning.

    Raises:
        ValueError: The model has no layer that Tilewright knows. It is left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers, coders = accelerate_kda(model), accelerate_vocoders(model)
    if not (layers or coders or any(map(is_kda_layer, model.modules()))):
        raise ValueError(
            f"{type(model).__name__} has no layer that Tilewright knows, and is unchanged. It knows the KDA "
            "and Gated DeltaNet layers of transformers' own models, and the vocoders DAC, SNAC, Oobleck and "
            "Qwen3-Omni's code2wav. For code that calls FLA, see tilewright.integrations.fla; for another "
            "vocoder, tilewright.vocoder"
        )
    message = "%s: %d delta-rule layers and %d audio encoders or decoders now run on Tilewright"
    logger.info(message, type(model).__name__, layers, coders)
    return model
