"""Prepares chunks ahead of the scan, for calls whose time is that of one long chain of steps.

On the scan's own multiprocessor, preparation would make each step half as long again.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import load_bias, load_log_rate, rate_of
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.per_head.gates import AT_ONCE, activate_batch, batch_indices, store_first
from tilewright.kda.prefill.hopper.per_head.load import load_raw
from tilewright.kda.prefill.hopper.per_head.scratch import flag_of, store_operands
from tilewright.kda.prefill.hopper.per_head.squares import (
    decays_between,
    diagonal_of,
    pairs_in,
    solve_chunk,
    store_squares,
)
from tilewright.kda.prefill.hopper.per_head.stages import (
    RAW,
    HeadStage,
    HeadStages,
    allocate_head_stages,
    stage_at,
)
from tilewright.kda.prefill.hopper.sync_flags import draw_work_index, leaves_multiprocessor
from tilewright.kda.prefill.hopper.work_table import Tables, is_prepared, load_workers
from tilewright.primitives.gluon import barrier, from_lane, reinterpret
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import state_at, wait
from tilewright.primitives.strided import element
from tilewright.primitives.varlen import Sequences, chunk_at
from tilewright.primitives.warp_matrices import filled, gram, matrix_layout, read_shared

PREPARERS = gl.constexpr(costs.HEAD_PREPARERS)


class Work(NamedTuple):
    """One chunk of one head of q and k."""

    chunk_index: gl.tensor
    """It counts from the first of the pass."""
    key_head: gl.tensor
    batch: gl.tensor
    start: gl.tensor
    rows: gl.tensor


@gluon.jit
def kda_per_head_prepare(
    q_map: gl.tensor,
    k_map: gl.tensor,
    scratch: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    pass_: WorkspacePass,
    tables: Tables,
    form: Form,
    copies_keys: gl.tensor,
) -> None:
    """Stores the operands of every chunk and value head, on a persistent grid of CTAs of one warp.

    A CTA takes the products of a chunk of q and k once, and then solves each value head that shares them,
    while TMA brings its next chunk. Chunks are drawn in the order of their tokens.
    """
    stages = allocate_head_stages(form, 1, 1)
    pdl_wait(True)
    pdl_launch_dependents(True)
    workers, flags = load_workers(tables), tables.sync_flags
    if not is_prepared(workers):
        return
    if leaves_multiprocessor(flags, workers.vacated, PREPARERS):
        return
    work = find_work(tokens, sequences, pass_, flags, draw_work_index(flags, True))
    stage, count = stage_at(stages, gl.to_tensor(0)), gl.to_tensor(0)
    fetch(q_map, k_map, stages, work, copies_keys)
    while work.rows > 0:
        gates = load_gates(tokens, work, work.key_head * tokens.group.to(gl.int32))
        wait(stages.loaded, state_at(stages.loaded, count))
        drawing = draw_work_index(flags, True)
        raw = reinterpret(stage.raw, tokens.k.data.dtype.element_ty, [2 * CHUNK, DIM], RAW)
        qq, qk, kk = take_products(raw, work.rows)
        following = find_work(tokens, sequences, pass_, flags, drawing)
        fetch(q_map, k_map, stages, following, copies_keys)
        solve_group(stage, scratch, tokens, form, work, gates, (qk, kk), (diagonal_of(qq), diagonal_of(kk)))
        barrier()
        gl.atomic_xchg(flag_of(flags, pass_, work.key_head, work.chunk_index), 1, sem="release")
        work, count = following, count + 1


@gluon.jit
def find_work(
    tokens: Tokens, sequences: Sequences, pass_: WorkspacePass, flags: gl.tensor, drawing: gl.tensor
) -> Work:
    """The work that was drawn, or else the next that has rows. Past the last, the result has none."""
    key_heads, zero = tokens.heads.to(gl.int32) // tokens.group.to(gl.int32), gl.to_tensor(0)
    work, index = Work(zero, zero, zero, zero, zero), from_lane(drawing, 0)
    while (work.rows <= 0) & (index // key_heads < pass_.end - pass_.first):
        span, present = chunk_at(sequences, pass_.first + index // key_heads, CHUNK)
        batch, start = span.batch.to(gl.int32), span.start.to(gl.int32)
        rows = gl.where(present, span.end - span.start, 0).to(gl.int32)
        work = Work(index // key_heads, index % key_heads, batch, start, rows)
        if rows <= 0:  # with boundaries that are out of order, a scan may wait for it all the same
            gl.store(flag_of(flags, pass_, work.key_head, work.chunk_index), 1)
            index = from_lane(draw_work_index(flags, True), 0)
    return work


@gluon.jit
def fetch(q_map: gl.tensor, k_map: gl.tensor, stages: HeadStages, work: Work, copies_keys: gl.tensor) -> None:
    if work.rows > 0:
        row = gl.where(copies_keys != 0, work.chunk_index * CHUNK, work.start)
        fence_async_shared()  # the last products have read the stage
        load_raw(q_map, k_map, work.batch, work.key_head, row, stages, gl.to_tensor(0))


@gluon.jit
def load_gates(tokens: Tokens, work: Work, first: gl.tensor) -> gl.tuple:
    """g, beta, `A_log` and `dt_bias` for a batch of value heads. Past the group's end it repeats the last."""
    member, token = batch_indices()
    head, live = gl.minimum(first + member, (work.key_head + 1) * tokens.group - 1), token < work.rows
    g = gl.load(element(tokens.gates.g, work.batch, work.start + token, head, 0), live, 0.0)
    beta = gl.load(element(tokens.betas.beta, work.batch, work.start + token, head, 0), live, 0.0)
    return g, beta, load_log_rate(tokens.gates, head), load_bias(tokens.gates, head, 0, 1)


@gluon.jit
def solve_group(
    stage: HeadStage,
    scratch: gl.tensor,
    tokens: Tokens,
    form: Form,
    work: Work,
    gates: gl.tuple,
    squares: gl.tuple,
    norms: gl.tuple,
) -> None:
    LAYOUT: gl.constexpr = squares[0].type.layout
    group, live = tokens.group.to(gl.int32), batch_indices()[1] < work.rows
    end = (work.key_head + 1) * group
    for first in range(end - group, end, AT_ONCE):
        batch = activate_batch(tokens, gates[0], gates[1], rate_of(gates[2]), gates[3], live)
        if first + AT_ONCE < end:
            gates = load_gates(tokens, work, first + AT_ONCE)
        for head in range(first, gl.minimum(first + AT_ONCE, end)):
            batch = store_first(batch, stage)
            store_squares(stage, tokens, form, squares, norms, decays_between(stage, LAYOUT))
            precise = solve_chunk(stage, form)
            store_operands(scratch, work.chunk_index * tokens.heads.to(gl.int32) + head, stage, form, precise)


@gluon.jit
def take_products(
    raw: gl.shared_memory_descriptor, rows: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The lower triangles of `q q^T`, `q k^T` and `k k^T`. What follows the first `rows` may be NaN."""
    qq = filled(0.0, CHUNK, CHUNK)
    qk, kk = qq, qq
    for first in gl.static_range(0, DIM, WIDTH):
        channels = raw.slice(first, WIDTH, dim=1)
        k = read_shared(channels.slice(0, CHUNK), matrix_layout(1)).to(gl.bfloat16)
        q = read_shared(channels.slice(CHUNK, CHUNK), matrix_layout(1)).to(gl.bfloat16)
        qq, qk, kk = gram(q, q, qq), gram(q, k, qk), gram(k, k, kk)
    return lower_rows(qq, rows), lower_rows(qk, rows), lower_rows(kk, rows)


@gluon.jit
def lower_rows(matrix: gl.tensor, rows: gl.tensor) -> gl.tensor:
    square = matrix.reshape(CHUNK, CHUNK)
    LAYOUT: gl.constexpr = square.type.layout
    i, j = pairs_in(LAYOUT)
    return gl.where((j <= i) & (i < rows), square, 0.0)
