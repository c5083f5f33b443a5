"""Chooses the schedules of a workspace pass from the real lengths, on the device, and fills their tables."""

import triton
import triton.language as tl

from tilewright.kda.common.segments import WorkspacePass, segment_of
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk import plan as tuned
from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.costs import Bounds, Range
from tilewright.kda.prefill.hopper.per_head.schedule import per_head_workers
from tilewright.kda.prefill.hopper.shares import NEVER, Load, clamp, is_within, share_out
from tilewright.kda.prefill.hopper.work_table import Line, Tables, Workers, fill_entries, store_workers
from tilewright.primitives.pdl import pdl_launch_dependents
from tilewright.primitives.varlen import Sequences, boundary, sequence_at

CHUNK, DIM = tl.constexpr(tuned.CHUNK), tl.constexpr(tuned.DIM)
SIZE = tl.constexpr(costs.MAX_WORKERS)
"""The entries that a program writes, and the sequences or the choices that it looks at together."""
CUTOFFS = tl.constexpr(16)
ON_CHIP_START_US, ON_CHIP_STEP_US = tl.constexpr(costs.ON_CHIP_START_US), tl.constexpr(costs.ON_CHIP_STEP_US)
PREPARE_US, STATE_US = tl.constexpr(costs.PREPARE_US), tl.constexpr(costs.STATE_US)
HALF_STEP_US, STEP_US = tl.constexpr(costs.HALF_STEP_US), tl.constexpr(costs.STEP_US)
HALF_CHIP_US, CHIP_US = tl.constexpr(costs.HALF_CHIP_US), tl.constexpr(costs.CHIP_US)
START_US, SCAN_MARGIN = tl.constexpr(costs.START_US), tl.constexpr(costs.SCAN_MARGIN)
SPLIT_START_US, SPLIT_US = tl.constexpr(costs.SPLIT_START_US), tl.constexpr(costs.SPLIT_US)
FEWEST_STEPS, ANY_LENGTH = tl.constexpr(costs.FEWEST_STEPS), tl.constexpr(costs.ANY_LENGTH)


@triton.jit
def kda_schedule(
    sequences: Sequences,
    states: States,
    pass_: WorkspacePass,
    bounds: Bounds,
    on_chip: Tables,
    streamed: Tables,
    out: tl.tensor,
    copies_keys: tl.tensor,
    group: tl.tensor | None,
    PDL: tl.constexpr,
) -> None:
    """Fills both schedules' tables, clears their sync flags, and zeroes the output that no scan will write.

    The first programs serve the on-chip schedule and the rest the streamed one, `SIZE` entries each. Every
    program makes the same choices for itself, so that none waits for another.

    With a gate for each head, all work is on the chip, and `group` value heads share q and k.
    """
    first = tl.cast(0, tl.int64)
    if pass_.first > 0:
        first = sequence_at(sequences, pass_.first, CHUNK)
    count = tl.minimum(sequences.total - first, pass_.end - pass_.first).to(tl.int32)
    heads, cutoff = on_chip.heads.to(tl.int32), tl.cast(bounds.cutoff.least, tl.int32)
    if bounds.cutoff.least < bounds.cutoff.most:
        cutoff = choose_cutoff(sequences, pass_, first, count, heads, bounds)

    start, tables = tl.program_id(0) * SIZE, on_chip
    is_on_chip = start < on_chip.words
    if not is_on_chip:
        start, tables = start - on_chip.words.to(tl.int32), streamed
    index = start + tl.arange(0, SIZE)
    tl.store(tables.sync_flags + index, 0)
    width, load, absent = mark_line(
        sequences, pass_, first, count, tables, cutoff, is_on_chip, group is not None
    )
    if group is not None:
        workers = per_head_workers(tables, width, load, bounds, group)
    elif is_on_chip:
        workers = on_chip_workers(tables, width, load, bounds)
    else:
        workers = streamed_workers(tables, width, load, bounds)
    store_workers(workers, index)
    # Not sooner: if preparation starts beside these programs, a whole streamed call is 5% slower.
    pdl_launch_dependents(PDL)
    tl.debug_barrier()  # the marks pass between threads
    if start < workers.entries:
        line = Line(tables.marks, first, count, width)
        fill_entries(sequences, states, pass_, line, workers, index, copies_keys, group is not None)
    clear_unwritten(sequences, pass_, absent, out, heads * DIM)


@triton.jit
def chunks_of(sequences: Sequences, pass_: WorkspacePass, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The chunks that each sequence has in the pass, and whether it has rows there that are padding.

    An empty sequence counts one chunk, since it has a state to pass through.
    """
    segment = segment_of(sequences, pass_, n, CHUNK)
    rows = (segment.span.end - segment.span.start).to(tl.int32)
    padded = ~segment.present & (rows > 0) & (n < sequences.total)
    return tl.where(segment.present, tl.maximum(tl.cdiv(rows, CHUNK), 1), 0), padded


@triton.jit
def choose_cutoff(
    sequences: Sequences,
    pass_: WorkspacePass,
    first: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    bounds: Bounds,
) -> tl.tensor:
    """The cutoff with which the two schedules, one after the other, end soonest. It tries powers of two."""
    choice = tl.arange(0, CUTOFFS)
    cutoffs = tl.where(choice == CUTOFFS - 1, ANY_LENGTH, (1 << choice) >> 1)
    AT_ONCE: tl.constexpr = 64
    segments = tl.zeros([AT_ONCE, CUTOFFS], tl.float32)
    chunks, longest = segments, segments
    for start in range(0, count, AT_ONCE):
        own, _ = chunks_of(sequences, pass_, first + start + tl.arange(0, AT_ONCE)[:, None])
        short = tl.where(own <= cutoffs[None, :], own, 0).to(tl.float32)
        segments, chunks, longest = segments + (short > 0), chunks + short, tl.maximum(longest, short)
    short = Load(heads * tl.sum(segments, 0), heads * tl.sum(chunks, 0), tl.max(longest, 0))
    long = Load(
        tl.max(short.segments) - short.segments, tl.max(short.chunks) - short.chunks, tl.max(short.longest)
    )

    units = tl.cast(bounds.multiprocessors, tl.float32)
    steps = tl.maximum(
        tl.maximum(short.chunks + short.segments, FEWEST_STEPS * short.segments) / units, short.longest + 1
    )
    whole = long.chunks * CHIP_US + 3 * long.segments * STATE_US / units  # a third of the chip scans
    streamed = START_US + tl.maximum(long.longest * HALF_STEP_US, whole)
    streamed = tl.minimum(streamed, tl.where(bounds.split.most > 0, split_us(long, units), NEVER))
    # Streamed shares have equal steps, so one that is full of short sequences is late by all their states.
    uneven = 1 - long.chunks / tl.maximum(long.segments * long.longest, 1)
    streamed += uneven * tl.minimum(long.segments / heads - 1, long.longest) * STATE_US
    total = tl.where(short.segments > 0, ON_CHIP_START_US + steps * ON_CHIP_STEP_US, 0.0)
    total += tl.where(long.segments > 0, streamed, 0.0)
    return tl.max(tl.where(total == tl.min(total), cutoffs, 0))


@triton.jit
def mark_line(
    sequences: Sequences,
    pass_: WorkspacePass,
    first: tl.tensor,
    count: tl.tensor,
    tables: Tables,
    cutoff: tl.tensor,
    is_on_chip: tl.tensor,
    PER_HEAD: tl.constexpr,
) -> tuple[tl.tensor, Load, Range]:
    """Stores where each of this schedule's sequences starts in a head's part of its line.

    Returns that part's width, the schedule's load, and a range of sequences that holds all that are padding.
    Only boundaries that are out of order can reach the table's capacity.
    """
    width, zeros = tl.cast(0, tl.int64), tl.zeros([SIZE], tl.int32)
    segments, longest, first_padded, last_padded = zeros, zeros, zeros + count, zeros - 1
    tl.store(tables.marks, 0)
    for start in range(0, count, SIZE):
        n = start + tl.arange(0, SIZE)
        chunks, padded = chunks_of(sequences, pass_, first + n)
        taken = (n < count) & (chunks > 0) & ((chunks <= cutoff) == is_on_chip)
        with_state = chunks + (FEWEST_STEPS - 1) if PER_HEAD else tl.maximum(chunks + 1, FEWEST_STEPS)
        steps = tl.where(taken, tl.where(is_on_chip, with_state, chunks), 0)
        ends = tl.minimum(width + tl.cumsum(steps), tables.capacity)
        tl.store(tables.marks + 1 + n, ends, n < count)
        width, segments, longest = tl.max(ends), segments + taken, tl.maximum(longest, steps)
        first_padded = tl.where(padded, tl.minimum(first_padded, n), first_padded)
        last_padded = tl.where(padded, n, last_padded)
    load = Load(
        tables.heads.to(tl.int32) * tl.sum(segments), (tables.heads * width).to(tl.int32), tl.max(longest)
    )
    return width.to(tl.int32), load, Range(first + tl.min(first_padded), first + tl.max(last_padded))


@triton.jit
def on_chip_workers(tables: Tables, width: tl.tensor, load: Load, bounds: Bounds) -> Workers:
    """No share is shorter than a sequence. So a state is handed on before the next worker wants it."""
    steps = tl.maximum(
        tl.cdiv(load.chunks, tl.cast(bounds.multiprocessors, tl.int32)), tl.minimum(load.longest, width)
    )
    return share_out(tables, load, steps, tl.cast(2, tl.int32), tl.cast(0, tl.int32), bounds, False)


@triton.jit
def streamed_workers(tables: Tables, width: tl.tensor, load: Load, bounds: Bounds) -> Workers:
    units = tl.cast(bounds.multiprocessors, tl.int32)
    workers = 1 + tl.arange(0, SIZE)[None, :]
    halves = 2 - tl.arange(0, 2)[:, None]
    scanners, step_us = workers * (3 - halves), tl.where(halves == 1, HALF_STEP_US, STEP_US)
    preparing = load.chunks * PREPARE_US / (units - scanners)
    scanning = (load.chunks * step_us + load.segments * STATE_US) / workers
    least = tl.maximum(load.longest * step_us, load.chunks * tl.where(halves == 1, HALF_CHIP_US, CHIP_US))
    # Where `least` sets the time, a second estimate breaks the tie.
    us = tl.maximum(tl.maximum(preparing, scanning), least) + 1e-3 * tl.maximum(
        preparing, SCAN_MARGIN * scanning
    )
    useful = (scanners < units) & (workers <= tl.maximum(load.segments, bounds.workers.least))
    us = tl.where(useful & is_within(workers, bounds.workers) & is_within(halves, bounds.halves), us, NEVER)
    whole_us = tl.min(us)
    best = tl.min(tl.where(us == whole_us, 2 * workers + halves - 1, 4 * SIZE))

    split = split_us(load, units.to(tl.float32)) < START_US + whole_us
    split = clamp(split.to(tl.int32), bounds.split)
    total = clamp(tl.where(split != 0, units // 4, best // 2), bounds.workers)
    half_count = clamp(tl.where(split != 0, 1, best % 2 + 1), bounds.halves)
    return share_out(tables, load, tl.cdiv(load.chunks, total), half_count, split, bounds, split == 0)


@triton.jit
def split_us(load: Load, multiprocessors: tl.tensor) -> tl.tensor:
    """The time with split sequences. A worker is four CTAs: two halves, each of two phases."""
    workers = multiprocessors / 4
    chunk_us = tl.maximum(PREPARE_US / multiprocessors + 2 * HALF_STEP_US / workers, SPLIT_US)
    return SPLIT_START_US + load.chunks * chunk_us + load.segments * STATE_US / workers


@triton.jit
def clear_unwritten(
    sequences: Sequences, pass_: WorkspacePass, padded: Range, out: tl.tensor, pitch: tl.tensor
) -> None:
    """Zeroes the rows of sequences that are padding, and in the first pass those outside all sequences."""
    if sequences.cu_seqlens is not None:
        start, end = boundary(sequences, 0), boundary(sequences, sequences.total)
        if (pass_.first == 0) & (end - start < sequences.tokens):
            for side in range(2):
                clear_rows(out, pitch, side * end, tl.where(side == 0, start, sequences.tokens))
    if sequences.state_indices is not None:
        for n in range(padded.least, padded.most + 1):
            segment = segment_of(sequences, pass_, n, CHUNK)
            if not segment.present:
                row = segment.span.batch * sequences.tokens
                clear_rows(out, pitch, row + segment.span.start, row + segment.span.end)


@triton.jit
def clear_rows(out: tl.tensor, pitch: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    """All programs share the rows, which are contiguous."""
    HEADS: tl.constexpr = 16
    head, channel = tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    start, end = start * (pitch // DIM), end * (pitch // DIM)
    for first in range(start + tl.program_id(0) * HEADS, end, tl.num_programs(0) * HEADS):
        tl.store(out + (first + head) * DIM + channel, 0.0, first + head < end)
