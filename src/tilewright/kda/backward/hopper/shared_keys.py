"""`keys` for a gate for each head: a CTA sums the gradients of all the value heads that share q and k.

As there, each decay hands its gradient to just the gates that it spans, so nothing has to cancel.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.backward.arguments import Heads, TokenGradients, rows_of_record
from tilewright.kda.backward.hopper.blocks import (
    ROWS,
    Readers,
    SourceMaps,
    Sources,
    allocate_readers,
    allocate_sources,
    await_readers,
    await_sources,
    load_readers,
    load_sources,
    release_readers,
)
from tilewright.kda.backward.hopper.factors import BLOCK, GATE_SLOPE, LOG_DECAY, Q_READ, RATE_SLOPE
from tilewright.kda.backward.hopper.products import (
    BY_BLOCK,
    BY_COLUMN,
    BY_ROW,
    columns,
    meet_states,
    pair_gradients,
    product,
)
from tilewright.kda.backward.hopper.rows import clear_block, store_through_norm
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import READY
from tilewright.kda.intra_chunk.inverse import rounding_error
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.kda.prefill.hopper.per_head.stages import RAW
from tilewright.primitives.gluon import barrier, pinned
from tilewright.primitives.pdl import pdl_wait
from tilewright.primitives.strided import element
from tilewright.primitives.varlen import Sequences, Span, has_padding
from tilewright.primitives.warp_matrices import renamed, scaled, scaled_sum

BY_TOKEN = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))
"""Every warp has a whole vector of tokens."""
LEFT = gl.constexpr(gl.DotOperandLayout(0, BY_BLOCK.value, 2))
FROM_START, TO_END = gl.constexpr(0), gl.constexpr(1)


class Group(NamedTuple):
    """What the value heads of a group have in common, in one block."""

    block: Span
    readers: gl.shared_memory_descriptor
    spans: gl.shared_memory_descriptor
    """Two 0/1 matrices, [token, gate], that say which gates each token's span has."""


@gluon.jit
def kda_hopper_backward_shared_keys(
    states_map: gl.tensor,
    writes_map: gl.tensor,
    d_out_map: gl.tensor,
    d_v_map: gl.tensor,
    factors_map: gl.tensor,
    q_map: gl.tensor,
    k_map: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    heads: Heads,
    records: gl.tensor,
    targets: TokenGradients,
    PARTS: gl.constexpr,
) -> None:
    """Differentiates a group's records at a time, on a persistent grid of one CTA for each multiprocessor.

    One producer warp loads the blocks, and eight consumer warps each take 16 key channels. `PARTS` is
    the number of bf16s that sum to a pair's gradient.
    """
    sources, readers, group = allocate_sources(factors_map), allocate_readers(2), tokens.group.to(gl.int32)
    maps = SourceMaps(states_map, writes_map, d_out_map, d_v_map, factors_map)
    groups, token = records.to(gl.int32) // group, gl.arange(0, BLOCK, BY_ROW)[:, None]
    key_heads = Heads(heads.first.to(gl.int32) // group, heads.size.to(gl.int32) // group)
    spans = gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, BLOCK], RAW)
    spans.index(FROM_START).store(gl.where(columns() <= token, 1.0, 0.0).to(gl.bfloat16))
    spans.index(TO_END).store(gl.where(columns() > token, 1.0, 0.0).to(gl.bfloat16))
    fence_async_shared()
    pdl_wait(True)
    gl.warp_specialize(
        [
            (consume, (sources, readers, spans, tokens, sequences, key_heads, groups, targets, PARTS)),
            (produce, (sources, readers, maps, (q_map, k_map), group, sequences, key_heads, groups)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[24],
    )


@gluon.jit
def produce(
    sources: Sources,
    readers: Readers,
    maps: SourceMaps,
    reader_maps: gl.tuple,
    group: gl.tensor,
    sequences: Sequences,
    key_heads: Heads,
    groups: gl.tensor,
) -> None:
    count = gl.to_tensor(0)
    for index in range(gl.program_id(0), groups, gl.num_programs(0)):
        block, key_head = rows_of_record(sequences, key_heads, index, BLOCK)
        if block.start < block.end:
            load_readers(readers, reader_maps, count, block, key_head, 0)
            for member in range(group):
                record, head = index * group + member, key_head * group + member
                load_sources(sources, maps, count * group + member, record, block, head)
            count += 1


@gluon.jit
def consume(
    sources: Sources,
    readers: Readers,
    spans: gl.shared_memory_descriptor,
    tokens: Tokens,
    sequences: Sequences,
    key_heads: Heads,
    groups: gl.tensor,
    targets: TokenGradients,
    PARTS: gl.constexpr,
) -> None:
    count, index, size = gl.to_tensor(0), gl.program_id(0), tokens.group.to(gl.int32)
    while tl.condition(index < groups, disable_licm=True):  # or LLVM would hoist addresses, and spill them
        block, key_head = rows_of_record(sequences, key_heads, index, BLOCK)
        if has_padding(sequences, block.chunk_index, BLOCK):
            clear_group(targets, sequences, block, key_head, size)
        if block.start < block.end:
            tile = await_readers(readers, count, (block.end - block.start).to(gl.int32))
            d_q = gl.zeros([DIM, BLOCK], gl.float32, BY_BLOCK)
            d_k, group = d_q, Group(block, tile, spans)
            member = gl.to_tensor(0)
            while tl.condition(member < size, disable_licm=True):
                head = key_head * size + member
                d_q, d_k = add_head(
                    d_q, d_k, sources, count * size + member, group, tokens, targets, head, PARTS
                )
                member += 1
            q, k = release_readers(readers, count)
            store_through_norm(targets.q, block, key_head, q, as_rows(d_q), tokens.NORMALIZE)
            store_through_norm(targets.k, block, key_head, k, as_rows(d_k), tokens.NORMALIZE)
            count += 1
        index += gl.num_programs(0)


@gluon.jit
def as_rows(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x.to(gl.bfloat16).permute(1, 0), ROWS)


@gluon.jit
def clear_group(
    targets: TokenGradients, sequences: Sequences, block: Span, key_head: gl.tensor, size: gl.tensor
) -> None:
    clear_block(targets.q, sequences, block, key_head, DIM)
    clear_block(targets.k, sequences, block, key_head, DIM)
    for head in range(key_head * size, (key_head + 1) * size):
        clear_block(targets.v, sequences, block, head, DIM)
        clear_block(targets.g, sequences, block, head, 1)
        clear_block(targets.beta, sequences, block, head, 1)


@gluon.jit
def add_head(
    d_q: gl.tensor,
    d_k: gl.tensor,
    sources: Sources,
    count: gl.tensor,
    group: Group,
    tokens: Tokens,
    targets: TokenGradients,
    head: gl.tensor,
    PARTS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Adds a value head's gradients of q and k, and stores those of its gates and its betas."""
    block = group.block
    factors = await_sources(sources, count, (block.end - block.start).to(gl.int32))
    pairs = decayed(pair_gradients(sources, factors, targets.beta, block, head), factors)
    shared = gl.allocate_shared_memory(gl.bfloat16, [2 * BLOCK, BLOCK], RAW)
    shared.store(pairs.to(gl.bfloat16))
    fence_async_shared()
    if PARTS == 2:  # now, while the pairs are unrounded. It takes a sum of its own, since registers are short
        precise = gl.convert_layout(gl.sum(through_pairs(pairs, group, PARTS), 0), BY_TOKEN)
    terms = meet_states(sources, factors.slice(Q_READ, 2 * BLOCK), count)

    whole = factors.slice(LOG_DECAY + BLOCK - 1, 1).load(BY_COLUMN)
    written = terms.writer * gl.exp2(whole - factors.slice(LOG_DECAY, BLOCK).load(BY_COLUMN))[None, :]
    d_q, d_k = d_q + terms.q, d_k + terms.k + written
    q, k = by_channel(group.readers, 0), by_channel(group.readers, BLOCK)
    d_since, d_until = scaled_sum(q, terms.q, scaled(k, terms.k)), scaled(k, written)
    d_whole = renamed(terms.whole.reshape(DIM), BY_ROW)[:, None] * gl.exp2(whole)[None, :]
    d_g = d_whole.broadcast_to(DIM, BLOCK)
    if PARTS == 1:
        d_g += through_pairs(shared.load(BY_BLOCK), group, PARTS)
    d_g = warpgroup_mma(renamed(d_since, LEFT), group.spans.index(FROM_START), d_g, is_async=True)
    d_g = warpgroup_mma(renamed(d_until, LEFT), group.spans.index(TO_END), d_g, is_async=True)
    d_g, keys = warpgroup_mma_wait(0, deps=[d_g]), group.readers.slice(BLOCK, BLOCK).permute([1, 0])

    d_q = warpgroup_mma(keys, shared.slice(0, BLOCK).permute([1, 0]), d_q, is_async=True)
    d_k = warpgroup_mma(keys, shared.slice(BLOCK, BLOCK).permute([1, 0]), d_k, is_async=True)
    d_k = warpgroup_mma(group.readers.permute([1, 0]), shared, d_k, is_async=True)
    d_g = gl.convert_layout(gl.sum(d_g, 0), BY_TOKEN)
    store_gate_gradients(tokens, targets, block, head, factors, d_g + precise if PARTS == 2 else d_g)
    d_q, d_k = warpgroup_mma_wait(0, deps=[d_q, d_k])
    barrier()
    shared._keep_alive()  # or the sum above would use its memory while the products still read it
    return d_q, d_k


@gluon.jit
def decayed(pairs: gl.tensor, factors: gl.shared_memory_descriptor) -> gl.tensor:
    """Scales each pair's gradient by its decay. Only q reads its own token's write.

    Each gate is floored, so the log decays stay above -1,472, and their differences are right to 2e-4.
    """
    row, log_decay = pinned(gl.arange(0, 2 * BLOCK, BY_ROW)), factors.slice(LOG_DECAY, BLOCK)
    BY_READER: gl.constexpr = gl.SliceLayout(0, row.reshape(2, BLOCK).type.layout)
    later = log_decay.load(BY_READER)[None, :].broadcast_to(2, BLOCK).reshape(2 * BLOCK)
    exponent = renamed(later, BY_ROW)[:, None] - log_decay.load(BY_COLUMN)[None, :]
    return gl.where(columns() <= (row % BLOCK - row // BLOCK)[:, None], pairs * gl.exp2(exponent), 0.0)


@gluon.jit
def by_channel(readers: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tensor:
    return readers.slice(FIRST, BLOCK).permute([1, 0]).load(BY_BLOCK)


@gluon.jit
def through_pairs(pairs: gl.tensor, group: Group, PARTS: gl.constexpr) -> gl.tensor:
    """Hands each pair's term to the gates between its tokens. The result has a row for each reader's token.

    The products are the same for each head, but to keep them would spill.
    """
    keys, later = group.readers.slice(BLOCK, BLOCK).permute([1, 0]), group.spans.index(TO_END)
    products = warpgroup_mma_wait(0, deps=[product(group.readers, keys, BY_BLOCK)])
    terms = pairs * products if PARTS == 2 else scaled(pairs, products)
    d_g = warpgroup_mma(renamed(terms.to(gl.bfloat16), LEFT), later, gl.zeros_like(products), use_acc=False)
    if PARTS == 2:
        d_g = warpgroup_mma(renamed(rounding_error(terms, gl.bfloat16), LEFT), later, d_g)
    return gl.where(columns() <= pinned(gl.arange(0, 2 * BLOCK, BY_ROW))[:, None] % BLOCK, d_g, 0.0)


@gluon.jit
def store_gate_gradients(
    tokens: Tokens,
    targets: TokenGradients,
    block: Span,
    head: gl.tensor,
    factors: gl.shared_memory_descriptor,
    d_log_decay: gl.tensor,
) -> None:
    token = gl.arange(0, BLOCK, BY_TOKEN)
    d_g = d_log_decay * factors.slice(GATE_SLOPE, BLOCK).load(BY_TOKEN)
    gl.store(
        element(targets.g, block.batch, block.start + token, head, 0), d_g, token < block.end - block.start
    )
    if tokens.gates.form != READY:
        shares = targets.parameters + (block.chunk_index * tokens.heads + head) * 2
        gl.store(shares, gl.sum(d_log_decay * factors.slice(RATE_SLOPE, BLOCK).load(BY_TOKEN), 0))
        gl.store(shares + 1, gl.sum(d_g, 0))
