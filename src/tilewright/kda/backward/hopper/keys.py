"""The gradients of q, k, g and beta, with a gate for each channel.

Once the sums over the value channels are taken, key channels do not meet again until the norm. So each warp
keeps 16 of them in registers, and works through the block's four tiles from the last to the first.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.backward.arguments import Heads, TokenGradients, rows_of_record
from tilewright.kda.backward.hopper.blocks import (
    ROWS,
    WARPS,
    Readers,
    SourceMaps,
    Sources,
    allocate_readers,
    allocate_sources,
    await_readers,
    await_sources,
    clear_tails,
    load_readers,
    load_rows,
    load_sources,
    release_readers,
)
from tilewright.kda.backward.hopper.factors import BLOCK, Q_FACTOR
from tilewright.kda.backward.hopper.products import (
    meet_states,
    pair_gradients,
)
from tilewright.kda.backward.hopper.rows import clear_block, store_block, store_through_norm
from tilewright.kda.backward.hopper.sweep import TILES, BlockInputs, BlockOutputs, rounded_tiles, sweep_tiles
from tilewright.kda.backward.hopper.tiles import (
    Spans,
    make_spans,
)
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import READY, load_bias, load_log_rate, rate_of
from tilewright.kda.intra_chunk.inverse import rounding_error
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.kda.prefill.hopper.operands import FLAT
from tilewright.kda.prefill.hopper.per_head.stages import RAW
from tilewright.primitives.gluon import barrier, late_zero, reinterpret
from tilewright.primitives.pdl import pdl_wait
from tilewright.primitives.varlen import Sequences, Span, has_padding
from tilewright.primitives.warp_matrices import TILE, filled, indices, renamed


class KeyStages(NamedTuple):
    sources: Sources
    readers: Readers
    staged: gl.shared_memory_descriptor
    """Room for g in any dtype. The gradients of g and of q then overwrite it, tile by tile."""


@gluon.jit
def kda_hopper_backward_keys(
    states_map: gl.tensor,
    writes_map: gl.tensor,
    d_out_map: gl.tensor,
    d_v_map: gl.tensor,
    factors_map: gl.tensor,
    q_map: gl.tensor,
    k_map: gl.tensor,
    g_map: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    heads: Heads,
    records: gl.tensor,
    targets: TokenGradients,
    PARTS: gl.constexpr,
) -> None:
    """Differentiates a record at a time, on a persistent grid of one CTA for each multiprocessor.

    One producer warp loads the blocks, and eight consumer warps each take 16 key channels. `PARTS` is
    the number of bf16s that sum to a pair's gradient.
    """
    staged, spans = gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, DIM], RAW), make_spans()
    stages, records = (
        KeyStages(allocate_sources(factors_map), allocate_readers(1), staged),
        records.to(gl.int32),
    )
    maps = SourceMaps(states_map, writes_map, d_out_map, d_v_map, factors_map)
    pdl_wait(True)
    gl.warp_specialize(
        [
            (consume, (stages, spans, tokens, sequences, heads, records, targets, PARTS)),
            (produce, (stages, maps, (q_map, k_map), g_map, tokens.group, sequences, heads, records)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


@gluon.jit
def gates_in(stages: KeyStages, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    BITS: gl.constexpr = dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, BITS, rank=2)
    return reinterpret(stages.staged, dtype, [32 // BITS, BLOCK, DIM], LAYOUT).index(0)


@gluon.jit
def produce(
    stages: KeyStages,
    maps: SourceMaps,
    reader_maps: gl.tuple,
    g_map: gl.tensor,
    group: gl.tensor,
    sequences: Sequences,
    heads: Heads,
    records: gl.tensor,
) -> None:
    GATE_BYTES: gl.constexpr = BLOCK * DIM * g_map.dtype.primitive_bitwidth // 8
    count = gl.to_tensor(0)
    for record in range(gl.program_id(0), records, gl.num_programs(0)):
        block, head = rows_of_record(sequences, heads, record, BLOCK)
        if block.start < block.end:
            key_head = head.to(gl.int32) // group.to(gl.int32)
            load_sources(stages.sources, maps, count, record, block, head)
            load_readers(stages.readers, reader_maps, count, block, key_head, GATE_BYTES)
            load_rows((g_map,), block, head, stages.readers.full.index(0), gates_in(stages, g_map.dtype))
            count += 1


@gluon.jit
def consume(
    stages: KeyStages,
    spans: Spans,
    tokens: Tokens,
    sequences: Sequences,
    heads: Heads,
    records: gl.tensor,
    targets: TokenGradients,
    PARTS: gl.constexpr,
) -> None:
    count, record = gl.to_tensor(0), gl.program_id(0)
    while tl.condition(record < records, disable_licm=True):  # or LLVM would hoist addresses, and spill them
        block, head = rows_of_record(sequences, heads, record, BLOCK)
        if has_padding(sequences, block.chunk_index, BLOCK):
            for target in gl.static_range(4):  # q, k, g and v
                clear_block(targets[target], sequences, block, head, DIM)
            clear_block(targets.beta, sequences, block, head, 1)
        if block.start < block.end:
            outputs = differentiate_block(stages, spans, count, tokens, targets, block, head, PARTS)
            store_outputs(outputs, stages.readers, count, tokens, targets, block, head)
            count += 1
        record += gl.num_programs(0)


@gluon.jit
def differentiate_block(
    stages: KeyStages,
    spans: Spans,
    count: gl.tensor,
    tokens: Tokens,
    targets: TokenGradients,
    block: Span,
    head: gl.tensor,
    PARTS: gl.constexpr,
) -> BlockOutputs:
    warp, row, _ = indices(filled(0.0, TILE, TILE))
    log_rate, bias = load_log_rate(tokens.gates, head), load_bias(tokens.gates, head, warp * TILE + row, DIM)
    rows = (block.end - block.start).to(gl.int32)
    factors = await_sources(stages.sources, count, rows)
    d_k = gl.allocate_shared_memory(gl.bfloat16, [BLOCK, DIM], RAW)
    pairs = store_pairs(pair_gradients(stages.sources, factors, targets.beta, block, head), d_k, PARTS)
    terms = rounded_tiles(meet_states(stages.sources, factors.slice(Q_FACTOR, 2 * BLOCK), count))

    readers, g = (
        await_readers(stages.readers, count, rows),
        gates_in(stages, tokens.gates.g.data.dtype.element_ty),
    )
    later = late_zero()  # those two loads queue behind TMA's, so nothing may wait for them before here
    clear_tails(g, rows)
    inputs = BlockInputs(readers, g, pairs, rate_of(log_rate + later), bias + later, rows)
    outputs = BlockOutputs(
        q=stages.staged.index(1),
        k=d_k,
        g=stages.staged.index(0),
        shares=gl.allocate_shared_memory(gl.float32, [TILES * 2 * DIM], FLAT),
    )
    sweep_tiles(inputs, terms, outputs, spans, tokens.gates)
    return outputs


@gluon.jit
def store_pairs(pairs: gl.tensor, d_k: gl.shared_memory_descriptor, PARTS: gl.constexpr) -> gl.tuple:
    """A second part borrows the place of k's gradient, where a tile overwrites only its own readers' rows."""
    first = gl.allocate_shared_memory(gl.bfloat16, [2 * BLOCK, BLOCK], RAW)
    first.store(pairs.to(gl.bfloat16))
    if PARTS == 2:
        rest = reinterpret(d_k, gl.bfloat16, [2 * BLOCK, BLOCK], RAW)
        rest.store(rounding_error(pairs, gl.bfloat16))
        return first, rest
    else:
        return (first,)


@gluon.jit
def store_outputs(
    outputs: BlockOutputs,
    readers: Readers,
    count: gl.tensor,
    tokens: Tokens,
    targets: TokenGradients,
    block: Span,
    head: gl.tensor,
) -> None:
    barrier()
    d_q, d_k, d_g = outputs.q.load(ROWS), outputs.k.load(ROWS), outputs.g.load(ROWS)
    if tokens.gates.form != READY:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
        shares = renamed(gl.sum(outputs.shares.load(LAYOUT).reshape(TILES, 2 * DIM), 0), LAYOUT)
        first = (block.chunk_index * tokens.heads + head) * (2 * DIM)
        gl.store(targets.parameters + first + gl.arange(0, 2 * DIM, LAYOUT), shares)
    fence_async_shared()  # TMA is about to overwrite the outputs
    q, k = release_readers(readers, count)
    store_block(targets.g, block, head, d_g)
    store_through_norm(targets.q, block, head, q, d_q, tokens.NORMALIZE)
    store_through_norm(targets.k, block, head, k, d_k, tokens.NORMALIZE)
