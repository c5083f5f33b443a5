"""The part of `kda_schedule` that chooses how the chip takes a pass with a gate for each head."""

import triton
import triton.language as tl

from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.costs import Bounds
from tilewright.kda.prefill.hopper.shares import NEVER, Load, clamp, share_out
from tilewright.kda.prefill.hopper.work_table import Tables, Workers

FUSED_STEP_US, COMPOSE_US = tl.constexpr(costs.FUSED_STEP_US), tl.constexpr(costs.COMPOSE_US)
HEAD_HALF_STEP_US, HEAD_STEP_US = tl.constexpr(costs.HEAD_HALF_STEP_US), tl.constexpr(costs.HEAD_STEP_US)
HEAD_PREPARE_START_US = tl.constexpr(costs.HEAD_PREPARE_START_US)
KEYS_US, SQUARES_US = tl.constexpr(costs.KEYS_US), tl.constexpr(costs.SQUARES_US)
LONE_KEYS_US, LONE_SQUARES_US = tl.constexpr(costs.LONE_KEYS_US), tl.constexpr(costs.LONE_SQUARES_US)
HEAD_SPLIT_US = tl.constexpr(costs.HEAD_SPLIT_US)
STATE_STEPS, MOST_PARTS = tl.constexpr(costs.FEWEST_STEPS - 1), tl.constexpr(costs.MAX_WORKERS)


@triton.jit
def per_head_workers(
    tables: Tables, width: tl.tensor, load: Load, bounds: Bounds, group: tl.tensor
) -> Workers:
    """The fastest of three: a CTA for each worker, two that each take half of the values, or a split.

    In the first, a CTA prepares its own chunks. For the others, `kda_per_head_prepare` does.
    """
    units, heads = tl.cast(bounds.multiprocessors, tl.int32), tables.heads.to(tl.int32)
    longest, chunks = tl.minimum(load.longest, width), load.chunks - STATE_STEPS * load.segments
    steps = tl.maximum(tl.cdiv(load.chunks, units), longest)
    half_steps = tl.maximum(tl.cdiv(load.chunks, units // 2), longest)
    spare = units - 2 * tl.cdiv(load.chunks, tl.maximum(half_steps, 1))
    prepare_us = HEAD_PREPARE_START_US + chunks * (KEYS_US / group + SQUARES_US)
    beside_us = time_beside(chunks, group, spare, half_steps, longest / tl.maximum(width, 1))
    fused_us = steps * FUSED_STEP_US
    halves_us = tl.minimum(prepare_us + half_steps * HEAD_HALF_STEP_US, beside_us)
    halves = clamp(tl.where(halves_us < fused_us, 1, 2), bounds.halves)
    steps, whole_us = tl.where(halves == 1, half_steps, steps), tl.where(halves == 1, halves_us, fused_us)
    # If every head is cut alike, those of a group read the same q and k at the same time, from L2.
    in_step = tl.cdiv(width, tl.maximum(width // tl.maximum(steps, 1), 1))
    steps = tl.where((group > 1) & (in_step > steps) & (in_step < 1.1 * steps), in_step, steps)

    parts, split_us = best_split(heads, width, longest, units, bounds)
    split = clamp((prepare_us + split_us < whole_us).to(tl.int32), bounds.split) * (2 * heads <= units)
    if split != 0:
        steps, halves = tl.cdiv(width, parts), tl.where(4 * (parts - 1) * heads <= units, 1, 2)
    beside = (halves == 1) & (split == 0) & (halves_us == beside_us)
    return share_out(tables, load, steps, halves, split, bounds, beside, tl.where(split != 0, heads, 1))


@triton.jit
def time_beside(
    chunks: tl.tensor, group: tl.tensor, spare: tl.tensor, half_steps: tl.tensor, longest_share: tl.tensor
) -> tl.tensor:
    """The time if `spare` multiprocessors prepare meanwhile. They may reach the longest sequence last."""
    prepare_us = chunks * (LONE_KEYS_US / group + LONE_SQUARES_US) / tl.maximum(spare, 1)
    scan_us = prepare_us * (1 - longest_share) + half_steps * HEAD_HALF_STEP_US
    return tl.where(spare > 0, HEAD_PREPARE_START_US + tl.maximum(scan_us, prepare_us), NEVER)


@triton.jit
def best_split(
    heads: tl.tensor, width: tl.tensor, longest: tl.tensor, units: tl.tensor, bounds: Bounds
) -> tuple[tl.tensor, tl.tensor]:
    """The parts into which each head is best split, and the time that they take once prepared.

    A head in n parts takes at most 2 (n - 1) CTAs to open, and as many to close.
    """
    parts = 2 + tl.arange(0, MOST_PARTS)
    steps, ctas = tl.cdiv(width, parts), 2 * (parts - 1) * heads
    step_us = tl.where(2 * ctas <= units, HEAD_HALF_STEP_US, HEAD_STEP_US) + HEAD_HALF_STEP_US
    us = HEAD_SPLIT_US + steps * step_us + longest // tl.maximum(steps, 1) * COMPOSE_US
    us = tl.where((ctas <= units) & (parts * heads >= bounds.workers.least), us, NEVER)
    return 2 + tl.argmin(us, 0), tl.min(us)
