"""Whether the kernel takes a call, and how it divides the work."""

import math
from dataclasses import dataclass

import torch

from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend

VECTOR, LANES = 4, 128
ROUNDS = (9, 4, 2)
OVERRUN = 1 << 14
"""The samples past a sequence's end for which either kernel may compute an offset."""
LANES_WANTED = 100
"""On each multiprocessor. Longer segments repeat less work at their ends, but leave fewer lanes."""


@dataclass(frozen=True)
class AntiAliasedPlan:
    vector: int
    """The channels of a lane."""
    rounds: int
    """A lane's segment has `6 rounds - 5` samples."""
    fast_sine: bool
    pdl: bool


def decline(problem: AntiAliasedProblem, device: Device) -> str | None:
    x = problem.inputs.x
    if x.dtype == torch.float64:
        return "has no float64 arithmetic"
    if x.shape[1] * (x.shape[2] + OVERRUN) >= 2**31:
        return "needs fewer than 2**31 elements in a sequence"
    return device.why_no_portable_kernels()


def plan(problem: AntiAliasedProblem, device: Device) -> AntiAliasedPlan:
    x = problem.inputs.x
    vector, wanted = math.gcd(x.shape[1], VECTOR), LANES_WANTED * device.multiprocessors
    rounds = next((n for n in ROUNDS if x.shape.numel() >= wanted * vector * (6 * n - 5)), ROUNDS[-1])
    fast_sine = device.capability > 0 and x.dtype.itemsize == 2
    return AntiAliasedPlan(vector, rounds, fast_sine, pdl=device.capability >= 90)


BACKEND = Backend(
    name="triton", decline=decline, plan=plan, launches="tilewright.activations.anti_aliased.portable.launch"
)
