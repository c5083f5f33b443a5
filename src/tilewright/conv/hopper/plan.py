"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.conv.packing import Packing, choose_block_k, make_packing
from tilewright.conv.problem import ConvProblem
from tilewright.runtime.device import HOPPER_SHARED_BYTES, PROVEN, Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import round_up


class ConvTile(NamedTuple):
    block_m: int
    widths: tuple[int, ...]
    """The widths of its one or two accumulators.

    Each is a power of two, but together they can fit 96 or 192 channels.
    """
    strip: int
    """Channels that go through the epilogue at a time."""
    warpgroups: int
    """The number of consumer warpgroups, which issue the MMAs."""
    resident: int
    """CTAs on a multiprocessor."""


@dataclass(frozen=True)
class ConvHopperPlan:
    tile: ConvTile
    block_k: int
    """Input channels in a pipeline stage."""
    stages: int
    ctas: int
    """CTAs that run at once."""
    packing: Packing


def decline(problem: ConvProblem, device: Device) -> str | None:
    reason = device.why_no_hopper_kernels() or problem.why_no_kernel()
    if reason is None and problem.dtype == torch.float32 and not problem.tf32:
        return "needs bfloat16, float16, or float32 with TF32 allowed"
    if reason is None and problem.in_channels == 1:
        return "needs more than one input channel in a group"
    return reason


def choose_tile(problem: ConvProblem) -> ConvTile:
    """Chooses the tile without regard to the length, so that a new length compiles nothing."""
    choices = ((128, 64), (128,), (64, 32), (64,), (32,))
    widths = min(choices, key=lambda x: round_up(problem.out_channels, sum(x)) * (1 + 32 / sum(x)))
    if problem.taps == 1:  # bound by memory: one CTA's epilogue hides behind the other's loads
        return ConvTile(64 if sum(widths) > 96 else 128, widths, strip=64, warpgroups=1, resident=2)
    # Of tiles that pad alike, 256 by 128 is the fastest. But the widest layers of a vocoder are also its
    # shortest, and there 128 by 192 fills the chip better.
    if problem.out_channels < 512 and problem.out_channels % 128 == 0:
        widths = (128,)
    strip = 64 // problem.dtype.itemsize
    if sum(widths) <= 64:
        return ConvTile(256, widths, strip=strip, warpgroups=1, resident=2)
    return ConvTile(128 if sum(widths) > 128 else 256, widths, strip=strip, warpgroups=2, resident=1)


def plan(problem: ConvProblem, device: Device) -> ConvHopperPlan:
    size = problem.dtype.itemsize
    tile, block_k = choose_tile(problem), choose_block_k(problem, 128 // size)
    # The driver and the barriers take up to 2 KiB.
    stage_bytes = size * block_k * (tile.block_m + sum(tile.widths))
    stages = (HOPPER_SHARED_BYTES // tile.resident - 2048) // stage_bytes
    packing = make_packing(problem, block_k, 32, tma_can_read(problem), period=problem.in_stride)
    return ConvHopperPlan(tile, block_k, min(stages, 8), device.multiprocessors * tile.resident, packing)


def tma_can_read(problem: ConvProblem) -> bool:
    """Whether TMA can read the input where it is. With a stride, TMA sees that many samples as one row."""
    x, stride = problem.x.spec, problem.in_stride
    (_, length, channels), (plane, pitch, _) = x.shape, x.strides
    rows_fit = pitch >= channels if stride == 1 else pitch == channels and length % stride == 0
    return x.vector_width > 1 and rows_fit and plane > 0


BACKEND = Backend(
    name="hopper", decline=decline, plan=plan, launches="tilewright.conv.hopper.launch", proven=PROVEN
)
