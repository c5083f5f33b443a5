"""Which calls the `ampere` backend takes."""

from dataclasses import dataclass

import torch

from tilewright.activations.anti_aliased.portable import plan as portable
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.device import PROVEN, Device
from tilewright.runtime.dispatch import Backend

VECTOR, BLOCKS = 4, 8


@dataclass(frozen=True)
class AntiAliasedAmperePlan:
    vector: int
    """The channels of a thread. A warp has eight times as many."""
    blocks: int
    """The length of a warp's segment, in blocks of eight samples."""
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
    return AntiAliasedAmperePlan(VECTOR, BLOCKS, pdl=device.capability >= 90)


BACKEND = Backend(
    name="ampere",
    decline=decline,
    plan=plan,
    launches="tilewright.activations.anti_aliased.ampere.launch",
    proven=PROVEN,
)
