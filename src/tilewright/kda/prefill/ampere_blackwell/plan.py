"""Which calls the `blackwell` and `ampere` backends take, and how they run them.

They are one source, in which `tl.dot` becomes tcgen05 or mma.sync. Both also run on Hopper, and are
tested there.
"""

from dataclasses import dataclass
from functools import partial

import torch

from tilewright.kda.common.workspace import Workspace, plan_workspace
from tilewright.kda.intra_chunk.plan import CHUNK, DIM, why_not_tuned
from tilewright.kda.prefill.portable import plan as portable
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.device import PROVEN, Device
from tilewright.runtime.dispatch import Backend

STEP_BYTES = portable.step_bytes(DIM, torch.bfloat16)


@dataclass(frozen=True)
class AmpereBlackwellPlan:
    solve_parts: int
    """The bf16 numbers that sum to each entry of a chunk's triangular solve."""
    instruction_set: str | None
    """An older one than the GPU's own, if the compiler is to keep to that."""
    workspace: Workspace
    value_tile: int = 64
    """Value channels in one scan program, 16 to a warp."""
    stages: int = 3
    operand_dtype = torch.bfloat16

    @property
    def scratch_bytes(self) -> int:
        return self.workspace.scratch_bytes


ASYNCHRONOUS = (90, 100, 103)
"""The compute capabilities whose MMAs are asynchronous, rather than each warp's own."""


def decline(problem: KdaProblem, device: Device, mma_sync: bool) -> str | None:
    if mma_sync and device.capability < 80:
        return f"needs an NVIDIA GPU from sm_80 on, found {device.arch}"
    if not mma_sync and device.capability not in ASYNCHRONOUS:
        return f"needs sm_100, sm_103 or sm_90, found {device.arch}"
    return device.why_no_gluon() or why_not_tuned(problem)


def plan(problem: KdaProblem, device: Device, mma_sync: bool) -> AmpereBlackwellPlan:
    instruction_set = "sm80" if mma_sync and device.capability in ASYNCHRONOUS else None
    workspace = plan_workspace(problem, CHUNK, CHUNK // portable.CHUNK * STEP_BYTES)
    return AmpereBlackwellPlan(
        solve_parts=1 + problem.may_overshoot, instruction_set=instruction_set, workspace=workspace
    )


BLACKWELL, AMPERE = (
    Backend(
        name=name,
        decline=partial(decline, mma_sync=name == "ampere"),
        plan=partial(plan, mma_sync=name == "ampere"),
        launches="tilewright.kda.prefill.ampere_blackwell.launch",
        proven=PROVEN,
    )
    for name in ("blackwell", "ampere")
)
