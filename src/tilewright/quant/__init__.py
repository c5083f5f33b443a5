"""Weight formats, in the layouts that checkpoints store and the kernels read. Plain PyTorch."""

from tilewright.quant.checkpoints import from_mxfp4
from tilewright.quant.rounding import quantize
from tilewright.quant.tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "from_mxfp4", "quantize"]
