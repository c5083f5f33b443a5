"""How a product is cut into work, for any backend.

A unit of work is one tile of the output, over one of `splits` stretches of K. A program takes `share` units
at a time, and those of one tile make a piece. If tiles have several pieces, each writes its float32 sums to
scratch, and another kernel adds them in a fixed order: results repeat bit for bit.
"""

import math
from dataclasses import dataclass, replace

from tilewright.gemm.problem import PLAIN, Factor, Problem
from tilewright.quant.formats import FORMATS
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import SCRATCH_ALIGNMENT, cdiv, round_up
from tilewright.tiling import MI350, TileOrder, Topology, default_order, plan_order

SHORTEST_PIECE = 512
"""Elements along K. A shorter piece would spend its time starting and storing."""


@dataclass(frozen=True)
class Schedule:
    m_tiles: int
    n_tiles: int
    order: TileOrder
    splits: int
    turns: int
    """Steps along K in each unit; a tile's last unit may have fewer."""
    share: int
    """Above 1 only in a single row of tiles, where it gives every program the same work (stream-K)."""
    steps: int
    partial_bytes: int
    """The pieces' sums, which start the scratch buffer."""

    @property
    def shares(self) -> int:
        return cdiv(self.m_tiles * self.n_tiles * self.splits, self.share)

    @property
    def parts(self) -> int:
        """The most pieces that a tile can have."""
        return cdiv(self.splits + self.share - math.gcd(self.splits, self.share), self.share)


def make_schedule(
    problem: Problem,
    device: Device,
    tile: tuple[int, int, int],
    turns: int,
    share: int,
    resident: int,
    x_bytes: float,
) -> Schedule:
    """`tile` is rows, channels and depth; `resident` programs share a multiprocessor; an x has `x_bytes`."""
    m_tiles, n_tiles, steps = map(cdiv, (problem.m, problem.n, problem.k), tile)
    order = default_order(m_tiles, n_tiles)
    if min(m_tiles, n_tiles) > 1:
        sizes = (int(problem.k * tile[0] * x_bytes), int(problem.k * tile[1] * element_bytes(problem.weight)))
        order = plan_order(m_tiles, n_tiles, *sizes, topology(device, resident))
    schedule = Schedule(m_tiles, n_tiles, order, cdiv(steps, turns), turns, share, steps, 0)
    size = 0 if schedule.parts == 1 else 4 * schedule.parts * problem.m * problem.n
    return replace(schedule, partial_bytes=round_up(size, SCRATCH_ALIGNMENT))


def element_bytes(factor: Factor) -> float:
    per_code = 1 if factor.format == PLAIN else FORMATS[factor.format].per_code
    return factor.codes.spec.dtype.itemsize / per_code


def topology(device: Device, resident: int) -> Topology:
    if device.arch == "gfx950":
        return Topology(MI350.dies, MI350.units_per_die * resident, MI350.cache_bytes)
    # The L2 of a large NVIDIA chip is two halves, and what all multiprocessors read is kept in both.
    return Topology(1, device.multiprocessors * resident, device.l2_bytes // 2)
