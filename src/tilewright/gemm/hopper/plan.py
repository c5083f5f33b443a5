"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.gemm.problem import PLAIN, Problem, View
from tilewright.gemm.schedule import Schedule, element_bytes, make_schedule
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import VECTOR_BYTES, cdiv

SHARED_BYTES = 228 << 10
"""Of a multiprocessor."""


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

    @property
    def scratch_bytes(self) -> int:
        return self.schedule.partial_bytes + self.staged_bytes


def decline(problem: Problem, device: Device) -> str | None:
    reason = device.why_no_hopper_kernels() or problem.why_no_kernel()
    if reason is None and problem.k and not tma_can_read(problem.weight.codes):
        return f"needs weight rows that are contiguous, and whole aligned vectors of {VECTOR_BYTES} bytes"
    return reason


def choose_tile(problem: Problem, device: Device) -> tuple[Tile, int]:
    """The tile, and the parts that K is split into. Splitting costs a kernel, so it comes last."""
    size = element_bytes(problem.weight)
    rows = min(max(1 << (problem.m - 1).bit_length(), 16), 256)

    def count(tile: Tile) -> int:
        return cdiv(problem.m, tile.rows) * cdiv(problem.n, tile.channels)

    if rows <= 32:
        # Four-bit codes take three instructions each to upcast, which needs several CTAs' warps.
        tile = Tile(rows, 64, 256, 128, warpgroups=1, resident=3 if size < 1 else 2 if size < 2 else 1)
        wanted = device.multiprocessors * (tile.resident if size < 1 else 1)
    elif rows == 64:
        tile = Tile(rows, 128, 128, 64, warpgroups=2, resident=2 if size < 1 else 1)
        wanted = device.multiprocessors * tile.resident
    else:
        depth, wanted = 128 if size < 1 else 64, device.multiprocessors
        tile = Tile(rows, 128, depth, depth // 2, warpgroups=2, resident=1)
        if 2 * count(tile) <= wanted:
            tile = tile._replace(rows=128)
    return tile, max(min(wanted // count(tile), problem.k // 512), 1)


def plan(problem: Problem, device: Device) -> HopperPlan:
    tile, splits = choose_tile(problem, device)
    schedule = make_schedule(problem, device, tile[:3], splits, tile.resident, x_bytes=2)
    stage_bytes = int(tile.depth * (2 * tile.rows + element_bytes(problem.weight) * tile.channels))
    # The epilogue transposes 4 KiB for each warpgroup, and the driver and the barriers take up to 2 KiB.
    spare_bytes = SHARED_BYTES // tile.resident - 4096 * tile.warpgroups - 2048
    programs = min(schedule.pieces, device.multiprocessors * tile.resident)
    in_place = problem.x.format == problem.weight.format == PLAIN and tma_can_read(problem.x.codes)
    staged_bytes = 0 if in_place else 2 * problem.m * cdiv(problem.k, tile.depth) * tile.depth
    return HopperPlan(tile, min(spare_bytes // stage_bytes, 8), programs, schedule, staged_bytes)


def tma_can_read(view: View) -> bool:
    spec, (rows, width) = view.spec, view.spec.shape
    return (
        spec.vector_width > 1 and width % spec.vector_width == 0 and (rows == 1 or spec.strides[0] >= width)
    )
