"""Hopper's preparation without TMA. It writes the operands as the portable scan reads them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.hopper.operands import CHUNK, DIM, Operands, allocate_ring, stage_of
from tilewright.kda.hopper.prepare import claim_work, prepare_block
from tilewright.kda.portable.operands import starts_of
from tilewright.kda.stages.arguments import Tokens
from tilewright.kda.stages.sequences import Sequences, Slab
from tilewright.runtime.gluon import barrier


@gluon.jit
def kda_hybrid_prepare(
    scratch: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    slab: Slab,
    out: gl.tensor,
    SOLVE_PARTS: gl.constexpr,
) -> None:
    index, head, block = claim_work(tokens, sequences, slab, out)
    if block.start < block.end:
        operands = stage_of(allocate_ring(1, gl.num_warps() * CHUNK, SOLVE_PARTS), 0)
        prepare_block(tokens, block, head, operands)
        barrier()
        store_operands(operands, scratch, index * gl.num_warps())


@gluon.jit
def store_operands(operands: Operands, scratch: gl.tensor, first_chunk: gl.tensor) -> None:
    chunk, offset = places(DIM)
    starts = starts_of(scratch, first_chunk + chunk, DIM)
    store(starts.q + offset, operands.q)
    store(starts.k + offset, operands.k)
    store(starts.w + offset, operands.w)

    chunk, offset = places(CHUNK)
    starts = starts_of(scratch, first_chunk + chunk, DIM)
    store(starts.qk + offset, operands.qk)
    store(starts.solve + offset, operands.solve[0])
    if len(operands.solve) == 2:
        store(starts.solve_rest + offset, operands.solve[1])

    channel = gl.arange(0, operands.decay.shape[0], gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    store(starts_of(scratch, first_chunk + channel // DIM, DIM).decay + channel % DIM, operands.decay)


@gluon.jit
def places(WIDTH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """For an operand of [tokens, WIDTH]: each row's chunk, and each element's offset within that."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [gl.num_warps(), 1], [1, 0])
    row = gl.arange(0, gl.num_warps() * CHUNK, gl.SliceLayout(1, layout))[:, None]
    return row // CHUNK, row % CHUNK * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def store(target: gl.tensor, operand: gl.shared_memory_descriptor) -> None:
    gl.store(target, operand.load(target.type.layout))
