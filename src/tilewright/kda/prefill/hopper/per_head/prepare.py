"""Prepares all chunks ahead of the scan, for calls whose time is that of one long chain of steps.

On the scan's own multiprocessor, preparation would make each step two thirds longer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import load_bias, load_log_rate, rate_of
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.per_head.gates import AT_ONCE, activate_batch, batch_indices, store_first
from tilewright.kda.prefill.hopper.per_head.load import load_raw
from tilewright.kda.prefill.hopper.per_head.scratch import OperandMaps, store_operands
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
from tilewright.kda.prefill.hopper.work_table import Tables, is_prepared, load_workers
from tilewright.primitives.gluon import barrier, reinterpret
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import state_at, wait
from tilewright.primitives.strided import element
from tilewright.primitives.varlen import Sequences, chunk_at
from tilewright.primitives.warp_matrices import filled, gram, matrix_layout, read_shared


class Work(NamedTuple):
    """One chunk of one head of q and k."""

    index: gl.tensor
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
    factors_map: gl.tensor,
    squares_map: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    pass_: WorkspacePass,
    tables: Tables,
    form: Form,
    copies_keys: gl.tensor,
) -> None:
    """Stores the operands of every chunk and value head, on a persistent grid of CTAs of one warp.

    A CTA takes the products of a chunk of q and k once, and then solves each value head that shares them,
    while TMA brings its next chunk.
    """
    stages, maps = allocate_head_stages(factors_map, 1, 1), OperandMaps(factors_map, squares_map)
    pdl_wait(True)
    pdl_launch_dependents(True)
    if not is_prepared(load_workers(tables)):
        return
    work = find_work(tokens, sequences, pass_, gl.program_id(0))
    stage, count = stage_at(stages, gl.to_tensor(0)), gl.to_tensor(0)
    fetch(q_map, k_map, stages, work, copies_keys)
    while work.rows > 0:
        gates = load_gates(tokens, work, work.key_head * tokens.group.to(gl.int32))
        following = find_work(tokens, sequences, pass_, work.index + gl.num_programs(0))
        wait(stages.loaded, state_at(stages.loaded, count))
        raw = reinterpret(stage.raw, tokens.k.data.dtype.element_ty, [2 * CHUNK, DIM], RAW)
        qq, qk, kk = take_products(raw, work.rows)
        fetch(q_map, k_map, stages, following, copies_keys)
        solve_group(stage, maps, tokens, form, work, gates, (qk, kk), (diagonal_of(qq), diagonal_of(kk)))
        work, count = following, count + 1
    tma.store_wait(0)


@gluon.jit
def find_work(tokens: Tokens, sequences: Sequences, pass_: WorkspacePass, index: gl.tensor) -> Work:
    """The CTA's first work from `index` on that has rows. If there is none, the result has none."""
    key_heads, zero = tokens.heads.to(gl.int32) // tokens.group.to(gl.int32), gl.to_tensor(0)
    work = Work(zero, zero, zero, zero, zero, zero)
    while (work.rows <= 0) & (index // key_heads < pass_.end - pass_.first):
        span, present = chunk_at(sequences, pass_.first + index // key_heads, CHUNK)
        batch, start = span.batch.to(gl.int32), span.start.to(gl.int32)
        rows = gl.where(present, span.end - span.start, 0).to(gl.int32)
        work = Work(index, index // key_heads, index % key_heads, batch, start, rows)
        index += gl.num_programs(0)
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
    maps: OperandMaps,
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
            tma.store_wait(0)
            barrier()
            batch = store_first(batch, stage)
            store_squares(stage, tokens, form, squares, norms, decays_between(stage, LAYOUT))
            precise = solve_chunk(stage, form)
            store_operands(maps, work.chunk_index * tokens.heads.to(gl.int32) + head, stage, form, precise)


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
