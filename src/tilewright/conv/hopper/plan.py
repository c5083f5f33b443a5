"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.conv.packing import Packing, choose_depth, make_packing
from tilewright.conv.problem import Problem
from tilewright.runtime.device import HOPPER_SHARED_BYTES, Device
from tilewright.runtime.tensors import round_up


class Tile(NamedTuple):
    rows: int
    widths: tuple[int, ...]
    """Of its one or two sums. Each is a power of two, but together they can fit 96 or 192 channels."""
    strip: int
    """Channels that go through the epilogue at a time."""
    warpgroups: int
    """That multiply."""
    resident: int
    """CTAs on a multiprocessor."""


@dataclass(frozen=True)
class HopperPlan:
    tile: Tile
    depth: int
    """Input channels in a pipeline stage."""
    stages: int
    slots: int
    """CTAs that run at once."""
    packing: Packing


def decline(problem: Problem, device: Device) -> str | None:
    reason = device.why_no_hopper_kernels() or problem.why_no_kernel()
    if reason is None and problem.dtype not in (torch.bfloat16, torch.float16):
        return f"needs bfloat16 or float16, got {problem.dtype}"
    if reason is None and problem.in_channels == 1:
        return "needs more than one input channel in a group"
    return reason


def choose_tile(problem: Problem) -> Tile:
    """It does not depend on the length, so that a new one compiles nothing."""
    choices = ((128, 64), (128,), (64, 32), (64,), (32,))
    widths = min(choices, key=lambda x: round_up(problem.out_channels, sum(x)) * (1 + 32 / sum(x)))
    if problem.taps == 1:  # bound by memory: one CTA's epilogue hides behind the other's loads
        return Tile(64 if sum(widths) > 96 else 128, widths, strip=64, warpgroups=1, resident=2)
    # Of tiles that pad alike, 256 by 128 is the fastest. But the widest layers of a vocoder are also its
    # shortest, and there 128 by 192 fills the chip better.
    if problem.out_channels < 512 and problem.out_channels % 128 == 0:
        widths = (128,)
    if sum(widths) <= 64:
        return Tile(256, widths, strip=32, warpgroups=1, resident=2)
    return Tile(128 if sum(widths) > 128 else 256, widths, strip=32, warpgroups=2, resident=1)


def plan(problem: Problem, device: Device) -> HopperPlan:
    tile, depth = choose_tile(problem), choose_depth(problem, 64)
    # The driver and the barriers take up to 2 KiB.
    stages = (HOPPER_SHARED_BYTES // tile.resident - 2048) // (2 * depth * (tile.rows + sum(tile.widths)))
    packing = make_packing(problem, depth, 32, tma_can_read(problem), period=problem.in_stride)
    return HopperPlan(tile, depth, min(stages, 8), device.multiprocessors * tile.resident, packing)


def tma_can_read(problem: Problem) -> bool:
    """With a stride, TMA sees that many samples as one row."""
    x, stride = problem.x.spec, problem.in_stride
    (_, length, channels), (plane, pitch, _) = x.shape, x.strides
    rows_fit = pitch >= channels if stride == 1 else pitch == channels and length % stride == 0
    return x.vector_width > 1 and rows_fit and plane > 0
