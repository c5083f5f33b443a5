"""Which calls the `triton` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.gemm.portable.plan import NATIVE_FP4
from tilewright.moe.problem import MoeProblem
from tilewright.moe.schedule import ProductSchedule, ScratchLayout, lay_out, schedule_product
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import round_up


@dataclass(frozen=True)
class MoePortablePlan:
    block_m: int
    block_n: int
    block_k: int
    operand_dtypes: tuple[torch.dtype, torch.dtype]
    """What the tensor cores take in either product."""
    native: bool
    """Whether the first product multiplies two MXFP4 operands as they are."""
    warps: int
    stages: int
    schedules: tuple[ProductSchedule, ...]
    layout: ScratchLayout


def decline(problem: MoeProblem, device: Device) -> str | None:
    return device.why_no_portable_kernels() or problem.why_no_kernel()


def plan(problem: MoeProblem, device: Device) -> MoePortablePlan:
    projections, mean_rows = (
        (problem.gate_up, problem.down),
        min(problem.pairs / problem.experts, problem.tokens),
    )
    native = problem.x.format == problem.gate_up.weight.format == "mxfp4" and device.arch in NATIVE_FP4
    if native or mean_rows > 64:  # Blackwell's block-scaled product has 128 rows
        (block_m, block_n, block_k), warps, resident = (128, 128, 128 if native else 64), 8, 1
    else:
        (block_m, block_n, block_k), warps, resident = (16 if mean_rows <= 16 else 64, 64, 128), 4, 4
    # Triton's interpreter computes bf16 products wrongly.
    first, second = (torch.float32 if device.interpreted else problem.product_dtype(x) for x in projections)
    inner_pitch, outer_pitch = (round_up(x.width, 8) for x in projections)
    return MoePortablePlan(
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        operand_dtypes=(first, second),
        native=native,
        warps=warps,
        stages=2 if device.is_amd else 3,
        schedules=tuple(
            schedule_product(problem, x, device, (block_m, block_n), x.width, resident) for x in projections
        ),
        layout=lay_out(problem, [block_m], inner_pitch, outer_pitch, second.itemsize),
    )


BACKEND = Backend(name="triton", decline=decline, plan=plan, launches="tilewright.moe.portable.launch")
