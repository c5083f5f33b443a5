"""How a product is cut into work, for any backend.

A piece of work is one tile of the output, over one of `splits` parts of K. With several parts, each writes
its float32 sums to scratch, and another kernel adds them in a fixed order: results repeat bit for bit.
"""

from dataclasses import dataclass

from tilewright.gemm.problem import PLAIN, Factor, Problem
from tilewright.quant.formats import FORMATS
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import cdiv
from tilewright.tiling import MI350, TileOrder, Topology, default_order, plan_order

SCRATCH_ALIGNMENT = 1024


@dataclass(frozen=True)
class Schedule:
    m_tiles: int
    n_tiles: int
    order: TileOrder
    splits: int
    turns: int
    """Steps along K in each part; the last part may have fewer."""
    partial_bytes: int
    """The parts' sums, which start the scratch buffer."""

    @property
    def pieces(self) -> int:
        return self.m_tiles * self.n_tiles * self.splits


def make_schedule(
    problem: Problem, device: Device, tile: tuple[int, int, int], splits: int, resident: int, x_bytes: float
) -> Schedule:
    """`tile` is rows, channels and depth; `resident` programs share a multiprocessor; an x has `x_bytes`."""
    m_tiles, n_tiles, steps = map(cdiv, (problem.m, problem.n, problem.k), tile)
    turns = cdiv(steps, splits)
    splits = cdiv(steps, turns)
    order = default_order(m_tiles, n_tiles)
    if min(m_tiles, n_tiles) > 1:
        sizes = (int(problem.k * tile[0] * x_bytes), int(problem.k * tile[1] * element_bytes(problem.weight)))
        order = plan_order(m_tiles, n_tiles, *sizes, topology(device, resident))
    partial_bytes = 0 if splits == 1 else 4 * splits * problem.m * problem.n
    return Schedule(
        m_tiles, n_tiles, order, splits, turns, cdiv(partial_bytes, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
    )


def element_bytes(factor: Factor) -> float:
    per_code = 1 if factor.format == PLAIN else FORMATS[factor.format].per_code
    return factor.codes.spec.dtype.itemsize / per_code


def topology(device: Device, resident: int) -> Topology:
    if device.arch == "gfx950":
        return Topology(MI350.dies, MI350.units_per_die * resident, MI350.cache_bytes)
    # The L2 of a large NVIDIA chip is two halves, and what all multiprocessors read is kept in both.
    return Topology(1, device.multiprocessors * resident, device.l2_bytes // 2)
