"""Which calls the `ampere` backend takes, and how it divides the work."""

from dataclasses import dataclass

import torch

from tilewright.activations.anti_aliased.portable import plan as portable
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.device import PROVEN, Device, register_cap
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import cdiv, round_up

VECTOR, UNROLL = 4, 2
"""The channels of a thread, of which a warp has eight times as many, and the steps that load together."""
RESIDENT_WARPS, MOST_STEPS = 20, 32


@dataclass(frozen=True)
class AntiAliasedAmperePlan:
    steps: int
    """Each but the first finishes eight samples of a warp's segment."""
    registers: int | None
    pdl: bool


def decline(problem: AntiAliasedProblem, device: Device) -> str | None:
    x, up, down, *_ = problem.inputs
    if device.capability < 80:
        return f"needs an NVIDIA GPU from sm_80 on, found {device.arch}"
    if x.dtype not in (torch.bfloat16, torch.float16) or not x.dtype == up.dtype == down.dtype:
        return "needs x and both filters in bfloat16, or all in float16"
    if x.shape[1] % VECTOR:
        return f"needs channels in multiples of {VECTOR}"
    return device.why_no_gluon() or portable.decline(problem, device)


def plan(problem: AntiAliasedProblem, device: Device) -> AntiAliasedAmperePlan:
    """Longer segments repeat less work, so they are the shortest that leave only one wave of warps."""
    batch, channels, length = problem.inputs.x.shape
    blocks = cdiv(batch * channels * length, 64 * VECTOR)
    steps = min(round_up(cdiv(blocks, RESIDENT_WARPS * device.multiprocessors) + 1, UNROLL), MOST_STEPS)
    return AntiAliasedAmperePlan(steps, register_cap(device, RESIDENT_WARPS), pdl=device.capability >= 90)


BACKEND = Backend(
    name="ampere",
    decline=decline,
    plan=plan,
    launches="tilewright.activations.anti_aliased.ampere.launch",
    proven=PROVEN,
)
