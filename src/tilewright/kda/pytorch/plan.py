"""How the `torch` backend runs a call. It takes every call."""

import math
from dataclasses import dataclass

from tilewright.kda.problem import SNAPSHOT_STEP, Problem
from tilewright.runtime.device import Device

LONGEST_CHUNK = 64
WINDOW_ELEMENTS = 1 << 19
"""Of one operand. Temporaries of 2 MB stay in a CPU's cache, and out of the allocator's slow path."""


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
    return TorchPlan(chunk, window=chunk * max(WINDOW_ELEMENTS // chunk_elements, 1))
