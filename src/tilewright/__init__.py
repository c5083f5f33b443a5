"""GPU kernels for PyTorch, in Triton and Gluon. Only `compiler` and the names in `__all__` are public."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tilewright import tiling, vocoder
from tilewright.activations.api import Snake, snake
from tilewright.conv.api import conv1d, conv_transpose1d
from tilewright.epilogues import ops
from tilewright.epilogues.api import epilogue
from tilewright.gemm.api import linear
from tilewright.gemm.module import QuantizedLinear
from tilewright.integrations.accelerate import accelerate
from tilewright.integrations.quantize import quantize_model
from tilewright.integrations.transformers.saving import register_with_transformers as _register
from tilewright.kda.api import chunk_kda, fused_recurrent_kda
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tilewright.moe.api import moe
from tilewright.norms.api import rms_norm_gated
from tilewright.quant import QuantizedTensor, from_mxfp4, quantize
from tilewright.short_conv.api import causal_conv1d

if TYPE_CHECKING:
    from tilewright import compiler as compiler
else:

    def __getattr__(name: str) -> ModuleType:
        """`compiler` needs Triton, so it is loaded on first use, and not by `import *`."""
        if name == "compiler":
            return importlib.import_module("tilewright.compiler")
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")


__all__ = [
    "QuantizedLinear",
    "QuantizedTensor",
    "Snake",
    "accelerate",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "conv1d",
    "conv_transpose1d",
    "epilogue",
    "from_mxfp4",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "linear",
    "moe",
    "ops",
    "quantize",
    "quantize_model",
    "rms_norm_gated",
    "snake",
    "tiling",
    "vocoder",
]
__version__ = "0.1.0"

_register()
