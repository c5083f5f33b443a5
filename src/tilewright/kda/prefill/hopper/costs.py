"""What the two schedules cost, and the bounds within which the device chooses between them.

The host knows the shapes, but no length of a packed batch. So it only rules out what cannot win, which saves
launches, and `schedule.py` chooses from the real lengths.
"""

from typing import NamedTuple

from tilewright.kda.intra_chunk.plan import CHUNK
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.tensors import cdiv

MAX_WORKERS = 256
PREPARERS = 3
"""CTAs of streamed preparation on a multiprocessor."""
HEAD_PREPARERS = 8
"""The same with a gate for each head, where each is one warp."""
RING_SLACK, LONGEST_RING = 6, 32
ANY_LENGTH = 1 << 30

# Measured on an H100, and those for a gate for each head on an H200.
ON_CHIP_START_US, ON_CHIP_STEP_US = 14.0, 2.7
"""An on-chip worker's time to fill its pipeline, and to take a chunk."""
FEWEST_STEPS = 4
"""The on-chip steps that a short sequence counts for. In a longer one, the state adds only one step."""
PREPARE_US, STATE_US = 2.15, 4.0
"""A multiprocessor's time to prepare a streamed chunk, and to load and store a state."""
HALF_STEP_US, STEP_US = 0.475, 0.73
"""The time to scan a streamed chunk, for a CTA with half of the value channels and for one with all."""
HALF_CHIP_US, CHIP_US = 0.031, 0.025
"""The least that the whole chip takes for one. Two CTAs that share a head both read its operands."""
SCAN_MARGIN = 1.3
"""Workers need time in hand, to catch up after a late chunk."""
START_US, SPLIT_START_US, SPLIT_US = 16.0, 42.0, 0.06
"""The whole chip's time: what no work shortens, and what a chunk adds when sequences are split."""
FUSED_STEP_US = 1.2
"""The time for `kda_per_head` to prepare and scan a chunk."""
HEAD_HALF_STEP_US, HEAD_STEP_US = 0.55, 0.95
"""Its time to scan a prepared chunk, with half of the value channels and with all."""
HEAD_PREPARE_START_US, KEYS_US, SQUARES_US = 6.0, 0.0055, 0.0016
"""The whole chip's time to prepare: to start, for each chunk of q and k, and for each value head's."""
LONE_KEYS_US, LONE_SQUARES_US = 0.3, 0.17
"""The last two for one multiprocessor, which latency limits rather than the memory's bandwidth."""
HEAD_SPLIT_US, COMPOSE_US = 15.0, 1.4
"""What splitting adds to its time: the two further launches, and each map that a state passes through."""


class Range(NamedTuple):
    least: int
    most: int


class Bounds(NamedTuple):
    """The choices that are left to the device. Only `split` changes any bit of a result."""

    cutoff: Range
    """The most chunks that a sequence may have in a workspace pass, and still be scanned on the chip."""
    workers: Range
    """The workers of the streamed schedule."""
    halves: Range
    """The halves of the value channels in one of its scanning CTAs."""
    split: Range
    """Whether its workers scan the parts of one sequence at the same time."""
    longest_ring: int
    multiprocessors: int

    @property
    def on_chip(self) -> bool:
        return self.cutoff.most > 0

    @property
    def streamed(self) -> bool:
        return self.cutoff.least < ANY_LENGTH

    @property
    def prepared(self) -> bool:
        """Whether `work_table.is_prepared` may hold."""
        return self.halves.least == 1 or self.split.most > 0

    @property
    def split_workers(self) -> int:
        """The workers if sequences are split, each of which is four CTAs, or 0 if none can be."""
        workers = min(max(self.multiprocessors // 4, self.workers.least), self.workers.most)
        return workers if self.streamed and self.split.most else 0


def bound_choices(problem: KdaProblem, width: int, multiprocessors: int) -> Bounds:
    """The bounds for workspace passes of `width` chunk indices."""
    heads, longest = problem.value_heads, min(cdiv(problem.tokens, CHUNK), width)
    if problem.per_head:
        cutoff = Range(ANY_LENGTH, ANY_LENGTH)
    elif problem.packed and problem.sequences > 1:
        always = longest <= 2 or _on_chip_wins(heads, longest, multiprocessors)
        cutoff = Range(ANY_LENGTH * always, ANY_LENGTH)
    else:
        segments = heads * min(problem.sequences, cdiv(width, longest))
        cutoff = Range(*[ANY_LENGTH * _on_chip_wins(segments, longest, multiprocessors)] * 2)
    halves_win = True
    if problem.per_head:
        sequences = 1 if problem.packed else problem.batch
        saved_us = longest * (FUSED_STEP_US - HEAD_HALF_STEP_US)
        halves_win = heads * sequences < multiprocessors and saved_us > HEAD_PREPARE_START_US
        steps = sequences * longest / (1 + multiprocessors // (2 * heads))
        split_wins = HEAD_SPLIT_US + steps * (HEAD_STEP_US + HEAD_HALF_STEP_US) < longest * HEAD_HALF_STEP_US
    else:
        split_wins = SPLIT_START_US + heads * longest * SPLIT_US < START_US + longest * HALF_STEP_US
    # With `allow_neg_eigval` nearly every chunk overshoots, so the parts would be scanned in turn after all.
    may_split = split_wins and not problem.batch_invariant and problem.beta_ceiling != 2
    return Bounds(
        cutoff=cutoff,
        workers=Range(1, MAX_WORKERS),
        halves=Range(2 - halves_win, 2),
        split=Range(0, int(may_split)),
        longest_ring=LONGEST_RING,
        multiprocessors=multiprocessors,
    )


def _on_chip_wins(segments: int, chunks: int, multiprocessors: int) -> bool:
    """The comparison of `schedule.choose_cutoff`, for segments that all have this many chunks."""
    on_chip = max(segments / multiprocessors, 1) * max(chunks + 1, FEWEST_STEPS) * ON_CHIP_STEP_US
    streamed = max(chunks * HALF_STEP_US, segments * (chunks * CHIP_US + 3 * STATE_US / multiprocessors))
    return ON_CHIP_START_US + on_chip <= START_US + streamed
