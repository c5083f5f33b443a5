"""Prepares all chunks ahead of the scan, for calls whose time is that of one long chain of steps.

On the scan's own multiprocessor, preparation would make each step two thirds longer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import LIFT, load_beta, load_head_gates
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.per_head.load import load_raw, plus
from tilewright.kda.prefill.hopper.per_head.scratch import OperandMaps, store_operands
from tilewright.kda.prefill.hopper.per_head.squares import (
    decays_between,
    diagonal_of,
    pairs_in,
    solve_chunk,
    store_squares,
)
from tilewright.kda.prefill.hopper.per_head.stages import (
    LANES,
    RAW,
    HeadStages,
    allocate_head_stages,
    stage_at,
)
from tilewright.kda.prefill.hopper.work_table import Tables, is_prepared, load_workers
from tilewright.primitives.gluon import barrier, reinterpret
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.pipeline import state_at, wait
from tilewright.primitives.varlen import Sequences, Span, chunk_at
from tilewright.primitives.warp_matrices import filled, gram, matrix_layout, read_shared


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

    A CTA takes the products of a chunk of q and k once, and then solves each value head that shares them.
    """
    stages, maps = allocate_head_stages(factors_map, 1, 1), OperandMaps(factors_map, squares_map)
    pdl_wait(True)
    pdl_launch_dependents(True)
    if not is_prepared(load_workers(tables)):
        return
    key_heads, count = tokens.heads.to(gl.int32) // tokens.group.to(gl.int32), gl.to_tensor(0)
    for item in range(
        gl.program_id(0), (pass_.end - pass_.first).to(gl.int32) * key_heads, gl.num_programs(0)
    ):
        index, key_head = item // key_heads, item % key_heads
        span, present = chunk_at(sequences, pass_.first + index, CHUNK)
        if present & (span.start < span.end):
            row = gl.where(copies_keys != 0, index * CHUNK, span.start.to(gl.int32))
            load_raw(q_map, k_map, span.batch.to(gl.int32), key_head, row, stages, count)
            prepare_group(stages, count, maps, tokens, form, span, index, key_head)
            count += 1
    tma.store_wait(0)


@gluon.jit
def prepare_group(
    stages: HeadStages,
    count: gl.tensor,
    maps: OperandMaps,
    tokens: Tokens,
    form: Form,
    span: Span,
    index: gl.tensor,
    key_head: gl.tensor,
) -> None:
    stage, group = stage_at(stages, count), tokens.group.to(gl.int32)
    log_decay, beta = load_gates(tokens, span, key_head * group)
    wait(stages.loaded, state_at(stages.loaded, count))
    raw = reinterpret(stage.raw, tokens.k.data.dtype.element_ty, [2 * CHUNK, DIM], RAW)
    qq, qk, kk = take_products(raw, (span.end - span.start).to(gl.int32))
    norms, end = (diagonal_of(qq), diagonal_of(kk)), (key_head + 1) * group
    LAYOUT: gl.constexpr = kk.type.layout
    for head in range(key_head * group, end):
        tma.store_wait(0)
        barrier()
        stage.log_decay.store(log_decay)
        stage.beta.store(beta)
        store_squares(stage, tokens, form, (qk, kk), norms, decays_between(stage, LAYOUT))
        precise = solve_chunk(stage, form)
        store_operands(maps, index * tokens.heads.to(gl.int32) + head, stage, form, precise)
        if head + 1 < end:
            log_decay, beta = load_gates(tokens, span, head + 1)


@gluon.jit
def load_gates(tokens: Tokens, span: Span, head: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """A stage's `log_decay` and `beta`."""
    token = span.start + gl.arange(0, CHUNK, LANES)
    lifted = load_head_gates(tokens.gates, span.batch, token, head, token < span.end)
    beta = load_beta(tokens.betas, span.batch, token, head, token < span.end)
    return gl.associative_scan(lifted * (1 / LIFT), 0, plus), beta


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
