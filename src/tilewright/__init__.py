"""GPU kernels for PyTorch, in Triton and Gluon. Only the names in `__all__` are public."""

from tilewright import tiling
from tilewright.epilogues import ops
from tilewright.epilogues.api import epilogue
from tilewright.gemm.api import linear
from tilewright.gemm.module import QuantizedLinear
from tilewright.integrations.accelerate import accelerate
from tilewright.kda.api import chunk_kda, fused_recurrent_kda
from tilewright.quant import QuantizedTensor, from_mxfp4, quantize

__all__ = [
    "QuantizedLinear",
    "QuantizedTensor",
    "accelerate",
    "chunk_kda",
    "epilogue",
    "from_mxfp4",
    "fused_recurrent_kda",
    "linear",
    "ops",
    "quantize",
    "tiling",
]
__version__ = "0.1.0"
