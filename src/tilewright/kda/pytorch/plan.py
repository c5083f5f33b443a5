"""How the `torch` backend runs a call. It takes every call."""

import math
from dataclasses import dataclass

from tilewright.kda.problem import SNAPSHOT_STEP, Problem
from tilewright.runtime.device import Device

LONGEST_CHUNK = 64
WINDOW_ELEMENTS = 1 << 19
"""Of one operand. Temporaries of 2 MB stay in a CPU's cache, and out of the allocator's slow path."""
GPU_WINDOW_ELEMENTS = 1 << 23
"""On a GPU, it is the launches that take the time."""


@dataclass(frozen=True)
class TorchPlan:
    chunk: int
    window: int
    """Tokens prepared at a time, which bounds the memory in use."""


def decline(problem: Problem, device: Device) -> str | None:
    return None


def plan(problem: Problem, device: Device) -> TorchPlan:
    longest = 1 if problem.recurrent else SNAPSHOT_STEP if problem.specs.snapshot_states else LONGEST_CHUNK
    chunk = math.gcd(longest, problem.history_spacing)
    chunk_elements = chunk * problem.value_heads * max(problem.key_dim, problem.value_dim)
    elements = WINDOW_ELEMENTS if device.arch == "cpu" else GPU_WINDOW_ELEMENTS
    return TorchPlan(chunk, window=chunk * max(elements // chunk_elements, 1))
