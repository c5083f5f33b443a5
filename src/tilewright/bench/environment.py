"""The versions of the software in use, for reports."""

import platform

import torch

import tilewright
from tilewright.runtime.device import default_device, describe_device


def versions() -> dict[str, str]:
    found = {
        "tilewright": tilewright.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "Triton": describe_device(default_device()).triton,
        "CUDA": torch.version.cuda,
        "ROCm": torch.version.hip,
    }
    return {name: version for name, version in found.items() if version}
