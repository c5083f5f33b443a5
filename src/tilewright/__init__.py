"""GPU kernels for PyTorch, in Triton and Gluon. Only the names in `__all__` are public."""

from tilewright.integrations.accelerate import accelerate
from tilewright.kda.api import chunk_kda, fused_recurrent_kda

__all__ = ["accelerate", "chunk_kda", "fused_recurrent_kda"]
__version__ = "0.1.0"
