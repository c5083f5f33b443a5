"""Which calls the `triton` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.conv.packing import Packing, choose_depth, make_packing
from tilewright.conv.problem import Problem
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import cdiv, round_up


@dataclass(frozen=True)
class PortablePlan:
    rows: int
    channels: int
    depth: int
    """It is 1 where each output reads one input channel: that needs no tensor cores."""
    precision: str
    """`tl.dot`'s, for float32."""
    widen: bool
    """Whether operands go to float32 first: Triton's interpreter computes bf16 products wrongly."""
    warps: int
    stages: int
    """Steps whose loads are in flight together."""
    overlap: bool
    packing: Packing


def decline(problem: Problem, device: Device) -> str | None:
    return device.why_no_portable_kernels() or problem.why_no_kernel()


def plan(problem: Problem, device: Device) -> PortablePlan:
    x, wide = problem.x.spec, problem.dtype == torch.float32
    precision = "tf32" if problem.tf32 and device.capability else "ieee"
    stages, overlap = 2 if device.is_amd else 3, device.capability >= 90
    if problem.in_channels == 1:
        channels = choose_width(problem.out_shape[-2], (64, 32, 16, 8))
        packing = make_packing(problem, 1, 1, in_place=x.strides[2] == 1)
        taps = min(cdiv(problem.taps, problem.phases), 8)
        return PortablePlan(4096 // channels, channels, 1, "ieee", True, 4, taps, overlap, packing)
    tensor_cores = not wide or precision == "tf32"
    channels = choose_width(problem.out_channels, (128, 64, 32, 16) if tensor_cores else (64, 32, 16))
    depth = choose_depth(problem, (32 if tensor_cores else 16) if wide else 64)
    packing = make_packing(problem, depth, channels, in_place=x.vector_width > 1)
    warps = 8 if channels == 128 or not tensor_cores else 4
    return PortablePlan(128, channels, depth, precision, device.interpreted, warps, stages, overlap, packing)


def choose_width(channels: int, widths: tuple[int, ...]) -> int:
    """The widest that adds no more than a quarter in padding."""
    return next((x for x in widths if 4 * round_up(channels, x) <= 5 * channels), widths[-1])
