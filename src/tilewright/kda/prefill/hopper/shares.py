"""Cuts a schedule's line into its workers' shares, within the bounds that the host has set."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.costs import Bounds, Range
from tilewright.kda.prefill.hopper.work_table import Tables, Workers

PREPARERS, RING_SLACK = tl.constexpr(costs.PREPARERS), tl.constexpr(costs.RING_SLACK)
NEVER = tl.constexpr(1e30)
"""The time of a choice that is ruled out."""


class Load(NamedTuple):
    """Some segments of a pass, over all heads."""

    segments: tl.tensor
    chunks: tl.tensor
    longest: tl.tensor


@triton.jit
def share_out(
    tables: Tables,
    load: Load,
    steps: tl.tensor,
    halves: tl.tensor,
    split: tl.tensor,
    bounds: Bounds,
    beside: tl.tensor,
    pieces: tl.tensor = 1,
) -> Workers:
    """Cuts the line into equal `pieces`, and each into shares of `steps`, so that no worker is empty.

    `beside` says whether preparation runs beside the scan.
    """
    parts = tl.cdiv(load.chunks // pieces, tl.maximum(steps, 1))
    total = pieces * parts
    vacated = tl.where(beside, total * (3 - halves), 0)
    under_way = (
        PREPARERS * tl.maximum(tl.cast(bounds.multiprocessors, tl.int32) - vacated, 0) // tl.maximum(total, 1)
    )
    ring = tl.minimum(under_way + RING_SLACK, tl.cast(bounds.longest_ring, tl.int32))
    return Workers(
        total,
        steps,
        total * steps,
        ring,
        halves,
        split,
        vacated,
        tl.maximum(parts, 1),
        tables.heads,
        tables.tokens,
        tables.work_table,
        tables.sync_flags,
    )


@triton.jit
def is_within(x: tl.tensor, bounds: Range) -> tl.tensor:
    return clamp(x, bounds) == x


@triton.jit
def clamp(x: tl.tensor, bounds: Range) -> tl.tensor:
    return tl.minimum(tl.maximum(x, tl.cast(bounds.least, tl.int32)), tl.cast(bounds.most, tl.int32))
