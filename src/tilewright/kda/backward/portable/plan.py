"""How the backward kernels run a call. They take every call that the `triton` backend takes."""

from dataclasses import dataclass, field

import torch

from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.backward.workspace import HeadWorkspace, plan_passes
from tilewright.kda.common.limits import LARGEST_DIM, decline, needs_float32, tile_for
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import round_up

CHUNK = 32
"""Shorter chunks keep more states, and longer ones do not fit in the registers of `keys`."""


@dataclass(frozen=True)
class BackwardPlan:
    operand_dtype: torch.dtype
    """The dtype of scratch, and of the large products' operands. Sums and carried states are float32."""
    precision: str
    """`tl.dot`'s `input_precision`, for the products whose operands are float32."""
    split_solve: bool
    """Whether a chunk's triangular solve, and what it multiplies, are each kept in two bf16 parts."""
    key_tile: int
    key_slice: int
    """Key channels that `prepare` holds in registers at a time."""
    key_part: int
    """The same for `keys`."""
    padded_values: int
    value_tile: int
    """Value channels in one scan program."""
    value_slice: int
    """Value channels that `values` and `keys` read at a time."""
    stages: int
    """The pipeline depth of the loads in the scans and in `keys`."""
    pdl: bool
    """Whether the two scans, which do not depend on each other, run side by side."""
    workspace: HeadWorkspace
    copies: dict[str, torch.dtype] = field(default_factory=dict)
    """Empty, since these kernels read any tensor where it lies."""


def plan(backward: BackwardProblem, device: Device) -> BackwardPlan:
    problem = backward.forward
    precise = needs_float32(problem, device)
    operand_dtype = torch.float32 if precise else torch.bfloat16
    tuned = device.capability == 90 and not precise
    key_tile = tile_for(problem.key_dim)
    precision = "tf32x3" if precise or problem.may_overshoot else "tf32"

    def cut(channels: int, width: int, precise_width: int = 16) -> int:
        """The interpreter's time goes by operations, whatever their size."""
        widest = LARGEST_DIM if device.interpreted else precise_width if precise else width
        return min(tile_for(channels), widest)

    value_tile = cut(problem.value_dim, 64)
    padded_values = round_up(problem.value_dim, value_tile)
    elements = CHUNK * (3 * key_tile + 5 * CHUNK + 2 * padded_values) + 2 * key_tile * padded_values
    record_bytes = elements * operand_dtype.itemsize + 4 * (key_tile + 4 * CHUNK)
    return BackwardPlan(
        operand_dtype=operand_dtype,
        precision=precision if device.capability else "ieee",
        split_solve=problem.may_overshoot and not precise,
        key_tile=key_tile,
        key_slice=cut(problem.key_dim, 32),
        key_part=key_tile if problem.per_head else cut(problem.key_dim, 64, precise_width=64),
        padded_values=padded_values,
        value_tile=value_tile,
        value_slice=cut(problem.value_dim, 32),
        stages=1 if precise or key_tile > 128 else 3 if tuned else 2,
        pdl=tuned,
        workspace=plan_passes(problem, CHUNK, record_bytes),
    )


BACKEND = Backend(
    name="triton",
    decline=lambda backward, device: decline(backward.forward, device),
    plan=plan,
    launches="tilewright.kda.backward.portable.launch",
)
