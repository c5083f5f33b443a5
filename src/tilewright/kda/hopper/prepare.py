"""The first kernel: one CTA reads one block of one head, and writes its operands to scratch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from tilewright.compiler.copies.layout import copy_layout
from tilewright.kda.hopper.chunk import RawBlock, prepare_chunks
from tilewright.kda.hopper.operands import (
    CHUNK,
    DIM,
    TILE,
    Operands,
    Scratch,
    allocate_ring,
    retyped,
    stage_of,
    store_stage,
)
from tilewright.kda.hopper.warp_tiles import indices
from tilewright.kda.stages.arguments import Tokens
from tilewright.kda.stages.gates import Gates, lifted_log_decay, load_beta
from tilewright.kda.stages.sequences import Sequences, Slab, Span, claim_block
from tilewright.kda.stages.strided import Strided, tile_of
from tilewright.runtime.gluon import async_load, barrier


@gluon.jit
def kda_prepare(
    wide: gl.tensor,
    small: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    slab: Slab,
    out: gl.tensor,
    SOLVE_PARTS: gl.constexpr,
) -> None:
    index, head, block = claim_work(tokens, sequences, slab, out)
    if block.start < block.end:
        ring = allocate_ring(1, gl.num_warps() * CHUNK, SOLVE_PARTS)
        prepare_block(tokens, block, head, stage_of(ring, 0))
        fence_async_shared()
        barrier()
        store_stage(ring, 0, Scratch(wide, small), index)
        tma.store_wait(0)


@gluon.jit
def claim_work(
    tokens: Tokens, sequences: Sequences, slab: Slab, out: gl.tensor
) -> tuple[gl.tensor, gl.tensor, Span]:
    """This CTA's place in scratch, its head and its rows."""
    heads = tokens.heads.to(gl.int32)
    # Last block first: the scan starts with what was written last, and finds it in L2.
    index = gl.num_programs(0) - 1 - gl.program_id(0)
    slot, head = slab.first + index // heads, index % heads
    row, channel = coordinates(True, 0)
    return index, head, claim_block(sequences, out + head * DIM, tokens.heads * DIM, slot, row, channel, DIM)


@gluon.jit
def prepare_block(tokens: Tokens, block: Span, head: gl.tensor, operands: Operands) -> None:
    """Leaves the operands in shared memory. It needs nothing newer than sm_80."""
    dtype: gl.constexpr = tokens.q.data.dtype.element_ty
    raw = RawBlock(retyped(operands.q, dtype), retyped(operands.k, dtype), retyped(operands.w, gl.float16))

    key_head = head // tokens.group.to(gl.int32)
    fetch(raw.q, tokens.q, block, key_head)
    fetch(raw.k, tokens.k, block, key_head)
    async_copy.commit_group()
    warp, row, _ = indices(CHUNK)
    token = block.start + warp * CHUNK + row
    beta = load_beta(tokens.betas, block.batch, token, head, token < block.end)
    activate(raw.gates, tokens.gates, block, head)
    async_copy.wait_group(0)
    barrier()

    prepare_chunks(raw, operands, beta, tokens.scale, tokens.NORMALIZE)


@gluon.jit
def fetch(tile: gl.shared_memory_descriptor, x: Strided, block: Span, head: gl.tensor) -> None:
    """Starts filling the tile with a block of x. Rows past the sequence's end become zeros, unread."""
    VECTORS: gl.constexpr = x.strides.vector > 1
    for first in gl.static_range(0, DIM, pass_width(VECTORS)):
        row, channel = coordinates(VECTORS, first)
        source = tile_of(x, block.batch, block.start, head, row, channel)
        live = row < (block.end - block.start).to(gl.int32)
        if VECTORS:
            async_load(tile, source, mask=live)
        else:
            tile.slice(first, pass_width(VECTORS), 1).store(gl.load(source, mask=live, other=0.0))


@gluon.jit
def activate(tile: gl.shared_memory_descriptor, gates: Gates, block: Span, head: gl.tensor) -> None:
    """Gates pass through registers, so their dtype and form cost no shared memory."""
    VECTORS: gl.constexpr = gates.g.strides.vector > 1
    for first in gl.static_range(0, DIM, pass_width(VECTORS)):
        row, channel = coordinates(VECTORS, first)
        live = row < (block.end - block.start).to(gl.int32)
        g = gl.load(tile_of(gates.g, block.batch, block.start, head, row, channel), mask=live, other=0.0)
        barrier()  # or ptxas sinks each load to its use, and their latencies add up
        lifted = lifted_log_decay(gates, g, head, channel, live, DIM, gl.float16)
        tile.slice(first, pass_width(VECTORS), 1).store(lifted)


@gluon.constexpr_function
def pass_width(vectors: bool) -> int:
    """Channels loaded at a time. Single elements each need an address, and registers are short."""
    return 128 if vectors else 32


@gluon.jit
def coordinates(VECTORS: gl.constexpr, FIRST: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A block's rows and one pass's channels, laid out so that a warp's loads coalesce.

    Without vectors, lanes run along tokens: that is the unit stride of a convolution's output.
    """
    if VECTORS:
        layout: gl.constexpr = copy_layout([gl.num_warps() * CHUNK, DIM], gl.bfloat16, TILE, gl.num_warps())
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [gl.num_warps() // 2, 2], [1, 0])  # type: ignore[no-redef]
    row = gl.arange(0, gl.num_warps() * CHUNK, gl.SliceLayout(1, layout))
    channel = gl.arange(FIRST, FIRST + pass_width(VECTORS), gl.SliceLayout(0, layout))
    return row[:, None], channel[None, :]
