"""Which calls the `triton` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.conv.packing import Packing, choose_block_k, make_packing
from tilewright.conv.problem import ConvProblem
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import cdiv, round_up


@dataclass(frozen=True)
class ConvPortablePlan:
    block_m: int
    block_n: int
    block_k: int
    """The input channels in a K tile. It is 1 for a depthwise convolution, which needs no tensor cores."""
    precision: str
    """`tl.dot`'s, for float32."""
    widen: bool
    """Whether operands go to float32 first: Triton's interpreter computes bf16 products wrongly."""
    warps: int
    stages: int
    """Steps whose loads are in flight together."""
    pdl: bool
    packing: Packing
    packs: bool = True
    """Whether the weight is packed. Otherwise the product reads it where it is, and applies weight norm."""


def decline(problem: ConvProblem, device: Device) -> str | None:
    return device.why_no_portable_kernels() or problem.why_no_kernel()


def plan(problem: ConvProblem, device: Device) -> ConvPortablePlan:
    x, wide = problem.x.spec, problem.dtype == torch.float32
    precision = "tf32" if problem.tf32 and device.capability else "ieee"
    stages, pdl = 2 if device.is_amd else 3, device.capability >= 90
    if problem.in_channels == 1:
        block_n = choose_width(problem.out_shape[-2], (64, 32, 16, 8))
        packing = make_packing(problem, 1, 1, in_place=x.strides[2] == 1)
        taps = min(cdiv(problem.taps, problem.phases), 8)
        return ConvPortablePlan(4096 // block_n, block_n, 1, "ieee", True, 4, taps, pdl, packing)
    tensor_cores = not wide or precision == "tf32"
    block_n = choose_width(problem.out_channels, (128, 64, 32, 16) if tensor_cores else (64, 32, 16))
    block_k = choose_block_k(problem, (32 if tensor_cores else 16) if wide else 64)
    packing = make_packing(problem, block_k, block_n, in_place=x.vector_width > 1)
    warps = 8 if block_n == 128 or not tensor_cores else 4
    return ConvPortablePlan(128, block_n, block_k, precision, device.interpreted, warps, stages, pdl, packing)


def choose_width(channels: int, widths: tuple[int, ...]) -> int:
    """The widest that adds no more than a quarter in padding."""
    return next((x for x in widths if 4 * round_up(channels, x) <= 5 * channels), widths[-1])


BACKEND = Backend(name="triton", decline=decline, plan=plan, launches="tilewright.conv.portable.launch")
