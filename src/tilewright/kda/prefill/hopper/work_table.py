"""The work table: which chunks each scanning CTA takes, and when. Each of the two schedules has one.

A schedule's chunks in a workspace pass, head after head, form one *line*. It is cut into equal shares, one
for each *worker*. A *segment* is the part of a worker's share that belongs to one head of one sequence. A
worker takes its segments from last to first, at one chunk a *step*. So where a cut divides a sequence, one
worker scans the start first and hands over the state, and the next worker scans the rest last.

The line may be cut between the heads first. No share then crosses those cuts, and all heads are cut alike.

On the chip, each sequence ends with empty steps, which stand for the time that its state takes.

`kda_schedule` writes all this into a table, where the other kernels find any step's work with one load.
"""

import enum
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kda.common.segments import WorkspacePass, segment_of
from tilewright.kda.common.states import States, is_recorded
from tilewright.kda.intra_chunk import plan as tuned
from tilewright.kda.prefill.hopper import plan
from tilewright.primitives.varlen import Segment, Sequences, Span


class Phase(enum.IntEnum):
    """What a scanning CTA does with a sequence that began in the worker before its own."""

    WHOLE = 0
    """Waits for its state."""
    OPEN = 1
    """Scans it from zero, for the offset of the worker's affine map."""
    MAP = 2
    """Scans it from the identity and without values, for the map's matrix. It scans nothing else."""
    CLOSE = 3
    """Scans it from the state that the composed maps give, or else waits for that. It scans nothing else."""


CHUNK = tl.constexpr(tuned.CHUNK)
WHOLE, OPEN, MAP, CLOSE = (tl.constexpr(phase.value) for phase in Phase)
ENTRY_WORDS = tl.constexpr(plan.ENTRY_WORDS)
HEAD, BATCH, START, KEY_START, ROWS, WORKER, STEP, OWN_PLACE, RING_PLACE = (tl.constexpr(n) for n in range(9))
"""The words of a step's entry. `ROWS` counts to the end of the segment. The places are where a streamed
chunk's operands can go in scratch. With a gate for each head, `OWN_PLACE` is its chunk index in the pass."""
HALFWAY, SEQUENCE, SLOT, LENGTH, DONE, FOLLOWING, FLAGS = (tl.constexpr(n) for n in range(9, 16))
"""`HALFWAY` says whether the state is wanted in the middle of the chunk. The rest are as in `WorkerSegment`
and `Segment`."""
HANDED_IN, HANDED_ON, PRESENT = (tl.constexpr(1 << n) for n in range(3))
"""The bits of `FLAGS`."""
CHOSEN = tl.constexpr(8)
"""The fields of `Workers` that the device chooses. They are stored just before the table's first entry."""


class Tables(NamedTuple):
    """A schedule's bookkeeping in scratch, as the host passes it to the kernels."""

    heads: tl.int64
    tokens: tl.int64
    """The length of the token axis."""
    capacity: tl.int64
    """The most steps that one head can have in the line."""
    words: tl.int64
    """The words of the sync flags, which are more than the entries of the work table."""
    work_table: tl.tensor
    sync_flags: tl.tensor
    marks: tl.tensor


class Line(NamedTuple):
    """One head's part of the line. It is `width` steps long, and holds some `sequences` from `first`."""

    marks: tl.tensor
    """Where each sequence starts, and where the last one ends. Those of the other schedule have no steps."""
    first: tl.tensor
    sequences: tl.tensor
    width: tl.tensor


class Workers(NamedTuple):
    total: tl.tensor
    steps: tl.tensor
    entries: tl.tensor
    ring: tl.tensor
    """The places at the start of each worker's scratch that its chunks reuse, so that they stay in L2."""
    halves: tl.tensor
    """The halves of the value channels in one scanning CTA. One takes twice the CTAs, and steps faster."""
    split: tl.tensor
    vacated: tl.tensor
    """The multiprocessors that preparation leaves to the scan, which are none if the scan follows it."""
    parts: tl.tensor
    """The workers that share a head if the line is cut between the heads, and otherwise all."""
    heads: tl.tensor
    tokens: tl.tensor
    work_table: tl.tensor
    sync_flags: tl.tensor


class Duty(NamedTuple):
    """The share of the work that a scanning CTA has, or one of its warpgroups."""

    worker: tl.tensor
    phase: tl.tensor
    half: tl.tensor
    """The first half of the value channels that it has."""


class WorkerSegment(NamedTuple):
    """A segment, as the scan sees it. It reads v and writes the output as [B * T, HV * V]."""

    extent: Segment
    head: tl.tensor
    row: tl.tensor
    key_start: tl.tensor
    rows: tl.tensor
    chunks: tl.tensor
    """The chunks to scan, which are none unless it runs."""
    step: tl.tensor
    following: tl.tensor
    """The step at which the next segment starts."""
    handed_in: tl.tensor
    handed_on: tl.tensor
    """Whether the sequence began in the worker before, and goes on in the worker after."""
    runs: tl.tensor
    writes: tl.tensor
    """Whether it starts from the true state, so that its outputs are the sequence's."""


@triton.jit
def store_workers(workers: Workers, index: tl.tensor) -> None:
    words = index
    for n in tl.static_range(CHOSEN):
        words = tl.where(index == n, workers[n], words)
    tl.store(workers.work_table - ENTRY_WORDS + index, words, index < CHOSEN)


@triton.jit
def load_workers(tables: Tables, in_halves: tl.tensor = False) -> Workers:
    """`in_halves` gives each CTA half of the value channels, whatever the table says."""
    words = tables.work_table - ENTRY_WORDS
    total, steps, entries, ring = tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)
    halves, split = tl.load(words + 4), tl.load(words + 5)
    vacated, parts = tl.load(words + 6), tl.load(words + 7)
    return Workers(
        total,
        steps,
        entries,
        ring,
        tl.where(in_halves, 1, halves),
        split,
        vacated,
        parts,
        tables.heads,
        tables.tokens,
        tables.work_table,
        tables.sync_flags,
    )


@triton.jit
def is_prepared(workers: Workers) -> tl.tensor:
    """Whether, with a gate for each head, a kernel of its own prepares the chunks before they are scanned."""
    return (workers.halves == 1) | (workers.split != 0)


@triton.jit
def has_duty(workers: Workers, drawn: tl.tensor, closes: tl.tensor) -> tl.tensor:
    """Whether there is work for the scanning CTA that drew this number, in a first or a closing launch."""
    first, each = count_duties(workers, closes)
    return drawn // (3 - workers.halves) < first + each * (workers.total // workers.parts)


@triton.jit
def duty_of(workers: Workers, drawn: tl.tensor, closes: tl.tensor) -> Duty:
    first, each = count_duties(workers, closes)
    half, drawn = drawn % (3 - workers.halves), drawn // (3 - workers.halves)
    later, each = drawn - first, tl.maximum(each, 1)
    worker = tl.where(later < 0, drawn, later // each * workers.parts + later % each + 1)
    opening = tl.where(workers.split == 0, WHOLE, tl.where(later < 0, OPEN, MAP))
    return Duty(worker, tl.where(closes != 0, CLOSE, opening), half)


@triton.jit
def count_duties(workers: Workers, closes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The workers that start a launch, and how many of every `parts` follow them, with a map or to close.

    The first of the parts needs neither, and the last needs no map.
    """
    each = tl.maximum(workers.parts - tl.where(closes != 0, 1, 2), 0)
    return tl.where(closes != 0, 0, workers.total), workers.split * each


@triton.jit
def fill_entries(
    sequences: Sequences,
    states: States,
    pass_: WorkspacePass,
    line: Line,
    workers: Workers,
    index: tl.tensor,
    copies_keys: tl.tensor,
    PER_HEAD: tl.constexpr,
) -> None:
    worker, step, pitch = index % workers.total, index // workers.total, workers.steps
    shared = workers.heads.to(tl.int32) * line.width // (workers.total // workers.parts)
    before = worker % workers.parts * pitch
    begin, steps = worker // workers.parts * shared + before, tl.minimum(pitch, shared - before)
    exists, left = step < steps, tl.maximum(steps - 1 - step, 0)
    # Counting back from the share's end finds the segment. Its own chunks are then taken forwards.
    head, mirrored = (begin + left) // line.width, (begin + left) % line.width
    n = sequence_in(line, mirrored)
    mark = tl.load(line.marks + n)
    end = tl.minimum(tl.load(line.marks + n + 1), mirrored + step + 1)
    position = tl.maximum(mark, mirrored - left) + end - 1 - mirrored
    segment = segment_of(sequences, pass_, line.first + n, CHUNK)
    length, skipped = (segment.span.end - segment.span.start).to(tl.int32), (position - mark) * CHUNK
    rows = tl.where(exists, tl.maximum(tl.minimum(length, (end - mark) * CHUNK) - skipped, 0), 0)
    handed_in, handed_on, done = skipped > 0, skipped + rows < length, segment.done + skipped

    present = exists & (~handed_in | (rows > 0))
    flags = handed_in * HANDED_IN + handed_on * HANDED_ON + present * PRESENT
    following, start = tl.where(exists, step + end - position, pitch), segment.span.start + skipped
    key_start = tl.where(copies_keys != 0, segment.span.chunk_index * CHUNK + skipped, start)
    own, ring = index_of(workers, worker, step), index_of(workers, worker, step % workers.ring)
    if PER_HEAD:  # its preparation does not follow the table
        own = segment.span.chunk_index + skipped // CHUNK
    halfway = is_recorded(states, segment, done + CHUNK // 2)
    store_words(workers, index, HEAD, (head, segment.span.batch, start, key_start))
    store_words(workers, index, ROWS, (rows, worker, step, own))
    store_words(workers, index, RING_PLACE, (ring, halfway, segment.sequence, segment.slot))
    store_words(workers, index, LENGTH, (segment.length, done, following, flags))


@triton.jit
def store_words(workers: Workers, index: tl.tensor, FIRST: tl.constexpr, words: tl.tuple) -> None:
    """Stores four adjacent words of each entry at once."""
    word, values = tl.arange(0, 4)[None, :], tl.zeros([index.shape[0], 4], tl.int32)
    for n in tl.static_range(4):
        values = tl.where(word == n, (index * 0 + words[n].to(tl.int32))[:, None], values)
    entry = workers.work_table + index[:, None] * ENTRY_WORDS
    tl.store(entry + FIRST + word, values, index[:, None] < workers.entries)


@triton.jit
def sequence_in(line: Line, position: tl.tensor) -> tl.tensor:
    """The last of the line's sequences that starts at or before `position`."""
    low, candidates = position * 0, line.sequences
    while candidates > 1:
        middle = low + candidates // 2
        low = tl.where(tl.load(line.marks + middle) <= position, middle, low)
        candidates -= candidates // 2
    return low


@triton.jit
def index_of(workers: Workers, worker: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The index of a step's sync flag, which is also that of its own place in scratch."""
    return worker * workers.steps + step


@triton.jit
def entry_of(workers: Workers, duty: Duty, step: tl.tensor) -> tl.tensor:
    return workers.work_table + (step * workers.total + duty.worker) * ENTRY_WORDS


@triton.jit
def own_place(workers: Workers, duty: Duty, step: tl.tensor) -> tl.tensor:
    return tl.load(entry_of(workers, duty, step) + OWN_PLACE)


@triton.jit
def segment_from(workers: Workers, duty: Duty, step: tl.tensor) -> WorkerSegment:
    """The segment that starts at `step`."""
    entry, phase = entry_of(workers, duty, step), duty.phase
    batch, start, rows = tl.load(entry + BATCH), tl.load(entry + START), tl.load(entry + ROWS)
    flags, span = tl.load(entry + FLAGS), Span(batch, start, start + rows, step)
    handed_in, handed_on, present = flags & HANDED_IN != 0, flags & HANDED_ON != 0, flags & PRESENT != 0
    sequence, slot = tl.load(entry + SEQUENCE).to(tl.int64), tl.load(entry + SLOT).to(tl.int64)
    segment = Segment(sequence, slot, tl.load(entry + LENGTH), span, tl.load(entry + DONE), present)
    runs = present & tl.where(phase == OPEN, ~handed_in | handed_on, True)
    runs &= tl.where(phase == MAP, handed_in & handed_on, True) & tl.where(phase == CLOSE, handed_in, True)
    writes = ~handed_in | (phase == WHOLE) | (phase == CLOSE)
    row, following = batch * workers.tokens.to(tl.int32) + start, tl.load(entry + FOLLOWING)
    head, chunks = tl.load(entry + HEAD), tl.where(runs, tl.cdiv(rows, CHUNK), 0)
    return WorkerSegment(
        segment,
        head,
        row,
        tl.load(entry + KEY_START),
        rows,
        chunks,
        step,
        following,
        handed_in,
        handed_on,
        runs,
        writes,
    )
