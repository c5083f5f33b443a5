"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.gemm.problem import PLAIN, Problem
from tilewright.gemm.schedule import SHORTEST_PIECE, Schedule, element_bytes, make_schedule
from tilewright.runtime.device import HOPPER_SHARED_BYTES, Device
from tilewright.runtime.tensors import VECTOR_BYTES, View, cdiv

FULL_ENOUGH = 0.8
"""If whole tiles keep this much of the chip busy, splitting K gains less than it costs."""


class Tile(NamedTuple):
    rows: int
    channels: int
    depth: int
    """Elements along K in a pipeline stage."""
    slice: int
    warpgroups: int
    """That multiply."""
    resident: int
    """CTAs on a multiprocessor."""


@dataclass(frozen=True)
class HopperPlan:
    tile: Tile
    stages: int
    programs: int
    schedule: Schedule
    staged_bytes: int
    """Of x's readied copy, which follows the partial sums in scratch; 0 if TMA reads x where it is."""
    permutes: bool
    """Whether the product itself puts x in order. For a few rows that is cheaper than one more kernel."""

    @property
    def scratch_bytes(self) -> int:
        return self.schedule.partial_bytes + self.staged_bytes


def decline(problem: Problem, device: Device) -> str | None:
    reason = device.why_no_hopper_kernels() or problem.why_no_kernel()
    if reason is None and problem.k and not tma_can_read(problem.weight.codes):
        return f"needs weight rows that are contiguous, and whole aligned vectors of {VECTOR_BYTES} bytes"
    return reason


def choose_tile(problem: Problem, device: Device) -> Tile:
    """With few rows, upcasting four-bit codes is the bottleneck, and needs the warps of several CTAs."""
    size = element_bytes(problem.weight)
    narrow, rows = size < 1, min(max(1 << (problem.m - 1).bit_length(), 8), 256)
    if rows == 32 and narrow:
        return Tile(rows, 128, 256, 128, warpgroups=1, resident=2)
    if rows <= 32:
        return Tile(rows, 64, 256, 128, warpgroups=1, resident=3 if narrow else 2 if size < 2 else 1)
    if rows == 64:
        return Tile(rows, 128, 128, 64, warpgroups=2, resident=2 if narrow else 1)
    if 2 * cdiv(problem.m, rows) * cdiv(problem.n, 128) <= device.multiprocessors:
        rows = 128
    depth = 128 if narrow else 64
    return Tile(rows, 128, depth, depth // 2, warpgroups=2, resident=1)


def divide(problem: Problem, tile: Tile, slots: int) -> tuple[int, int]:
    """A schedule's `turns` and `share`, for so many CTAs. Splitting K costs a kernel, so it comes last."""
    m_tiles, n_tiles, steps = map(cdiv, (problem.m, problem.n, problem.k), tile[:3])
    tiles, fewest = m_tiles * n_tiles, min(cdiv(SHORTEST_PIECE, tile.depth), steps)
    if tiles >= FULL_ENOUGH * slots * cdiv(tiles, slots) or fewest == steps:
        return steps, 1
    if m_tiles == 1:
        return 1, max(cdiv(tiles * steps, slots), fewest)
    return max(cdiv(steps, max(slots // tiles, 1)), fewest), 1


def plan(problem: Problem, device: Device) -> HopperPlan:
    tile = choose_tile(problem, device)
    slots = device.multiprocessors * tile.resident
    schedule = make_schedule(problem, device, tile[:3], *divide(problem, tile, slots), tile.resident, 2)
    stage_bytes = int(tile.depth * (2 * tile.rows + element_bytes(problem.weight) * tile.channels))
    # The epilogue transposes 4 KiB for each warpgroup, and the driver and the barriers take up to 2 KiB.
    spare_bytes = HOPPER_SHARED_BYTES // tile.resident - 4096 * tile.warpgroups - 2048

    x, in_order = problem.x.codes, problem.weight.format == PLAIN
    readable = x.spec.dtype == problem.product_dtype and tma_can_read(x)
    permutes = readable and not in_order and tile.rows <= 16
    staged_bytes = 0 if readable and (in_order or permutes) else 2 * problem.m * schedule.steps * tile.depth
    stages = min(spare_bytes // stage_bytes, 3 if permutes else 8)  # with 5, one row takes 3 to 5% longer
    return HopperPlan(tile, stages, min(schedule.shares, slots), schedule, staged_bytes, permutes)


def tma_can_read(view: View) -> bool:
    spec, (rows, width) = view.spec, view.spec.shape
    return (
        spec.vector_width > 1 and width % spec.vector_width == 0 and (rows == 1 or spec.strides[0] >= width)
    )
