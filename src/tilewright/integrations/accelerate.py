"""`tw.accelerate`: finds the layers of a model that Tilewright has kernels for."""

from typing import TypeVar

from torch import nn

from tilewright.integrations.transformers import accelerate_kda
from tilewright.runtime.backends import logger

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Makes a transformers model's KDA layers run on Tilewright, in place, and returns the model.

    Its weights and state dict stay as they are, and no other model changes. A call that needs gradients
    runs on the stock kernels.

    Raises:
        ValueError: The model has no layer that Tilewright knows. It is left unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not (layers := accelerate_kda(model)):
        raise ValueError(
            f"{type(model).__name__} has no layer that Tilewright knows, and is unchanged. It knows the KDA "
            "layers of transformers' own models; for code that calls FLA, see tilewright.integrations.fla"
        )
    logger.info("%s: %d KDA layers now run on Tilewright", type(model).__name__, layers)
    return model
