"""Which calls the `triton` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.kda.common.limits import LARGEST_DIM, decline, needs_float32, tile_for
from tilewright.kda.common.workspace import Workspace, plan_workspace
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend

CHUNK = 16


@dataclass(frozen=True)
class KdaPortablePlan:
    operand_dtype: torch.dtype
    """The dtype of scratch, and of the large products' operands. States are float32 regardless."""
    precision: str
    """`tl.dot`'s `input_precision`, for the products whose operands are float32."""
    split_solve: bool
    """Whether a chunk's triangular solve is kept in two bf16 parts instead of one."""
    key_tile: int
    key_slice: int
    """Key channels that preparation holds in registers at a time."""
    value_tile: int
    """Value channels in one scan program."""
    scan_warps: int
    scan_stages: int
    workspace: Workspace

    @property
    def scratch_bytes(self) -> int:
        return self.workspace.scratch_bytes


def step_bytes(key_tile: int, operand_dtype: torch.dtype) -> int:
    """The size of the operands for one step of the scan."""
    return CHUNK * (3 * key_tile + 3 * CHUNK) * operand_dtype.itemsize + 4 * key_tile


def plan(problem: KdaProblem, device: Device) -> KdaPortablePlan:
    precise = needs_float32(problem, device)
    operand_dtype = torch.float32 if precise else torch.bfloat16
    key_tile, widest = tile_for(problem.key_dim), LARGEST_DIM if device.interpreted else 16 if precise else 64
    return KdaPortablePlan(
        operand_dtype=operand_dtype,
        precision="tf32x3" if device.capability else "ieee",
        split_solve=problem.may_overshoot and not precise,
        key_tile=key_tile,
        value_tile=min(tile_for(problem.value_dim), widest),
        key_slice=key_tile if device.interpreted else min(key_tile, 16 if precise else 32),
        scan_warps=4,
        scan_stages=1 if precise else 2 if device.is_amd else 3,
        workspace=plan_workspace(problem, CHUNK, step_bytes(key_tile, operand_dtype)),
    )


BACKEND = Backend(
    name="triton", decline=decline, plan=plan, launches="tilewright.kda.prefill.portable.launch"
)
