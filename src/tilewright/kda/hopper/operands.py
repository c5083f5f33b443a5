"""The operands that preparation hands to the scan, in shared memory and in scratch.

For a chunk of 16 tokens that meets the state `S`, the scan computes

    u = solve @ v + w @ S        what each token writes, given all before it
    o = q @ S + qk @ u
    S = decay * S + k.T @ u

Norms, `scale`, beta and every decay are folded into these six. A block is several chunks, stacked.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.kda.hopper import plan
from tilewright.runtime.gluon import reinterpret, tma_load, tma_store

CHUNK = gl.constexpr(16)
DIM = gl.constexpr(plan.DIM)
TOKEN_BYTES = gl.constexpr(plan.TOKEN_BYTES)

TILE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
SQUARE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=32, element_bitwidth=16, rank=2))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Operands(NamedTuple):
    q: gl.shared_memory_descriptor
    """[tokens, 128], as are k and w."""
    k: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor
    qk: gl.shared_memory_descriptor
    """[tokens, 16]"""
    decay: gl.shared_memory_descriptor
    """128 float32s a chunk."""
    solve: Sequence[gl.shared_memory_descriptor]
    """One or two parts of [tokens, 16]. The second holds what rounding took from the first."""


class Scratch(NamedTuple):
    """Two TMA views of one buffer, in which each block's operands are contiguous.

    The small operands are the same size, so they travel as raw bytes through one descriptor.
    Encoding a descriptor costs host time on every call.
    """

    wide: gl.tensor
    """Rows of 128 bf16s; a box is one of q, k and w."""
    small: gl.tensor
    """Rows of 64 bf16s; a box is one of the other operands."""


@gluon.jit
def allocate_ring(STAGES: gl.constexpr, BLOCK: gl.constexpr, SOLVE_PARTS: gl.constexpr) -> Operands:
    """Each buffer gains a leading axis of stages; `stage_of` takes it off again."""
    SMALL: gl.constexpr = [STAGES, BLOCK // 4, 64]
    solve = [gl.allocate_shared_memory(gl.bfloat16, SMALL, TILE)]
    if SOLVE_PARTS == 2:
        solve = [solve[0], gl.allocate_shared_memory(gl.bfloat16, SMALL, TILE)]
    return Operands(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK, DIM], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK, DIM], TILE),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK, DIM], TILE),
        gl.allocate_shared_memory(gl.bfloat16, SMALL, TILE),
        gl.allocate_shared_memory(gl.bfloat16, SMALL, TILE),
        solve,
    )


@gluon.jit
def stage_of(ring: Operands, stage: gl.tensor) -> Operands:
    BLOCK: gl.constexpr = ring.q.shape[1]
    return Operands(
        ring.q.index(stage),
        ring.k.index(stage),
        ring.w.index(stage),
        reinterpret(ring.qk.index(stage), gl.bfloat16, [BLOCK, CHUNK], SQUARE),
        reinterpret(ring.decay.index(stage), gl.float32, [BLOCK // CHUNK * DIM], VECTOR),
        [reinterpret(part.index(stage), gl.bfloat16, [BLOCK, CHUNK], SQUARE) for part in ring.solve],
    )


@gluon.jit
def retyped(tile: gl.shared_memory_descriptor, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    """The same bytes as another 16-bit type."""
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    return reinterpret(tile, dtype, [ROWS, COLUMNS], TILE)


@gluon.jit
def chunk_of(block: Operands, CHUNK_INDEX: gl.constexpr) -> Operands:
    ROW: gl.constexpr = CHUNK_INDEX * CHUNK
    return Operands(
        block.q.slice(ROW, CHUNK),
        block.k.slice(ROW, CHUNK),
        block.w.slice(ROW, CHUNK),
        block.qk.slice(ROW, CHUNK),
        block.decay.slice(CHUNK_INDEX * DIM, DIM),
        [part.slice(ROW, CHUNK) for part in block.solve],
    )


@gluon.jit
def store_stage(ring: Operands, stage: gl.tensor, scratch: Scratch, index: gl.tensor) -> None:
    """Starts copying a stage to the `index`-th block of scratch."""
    buffers = in_order(ring)
    for n in gl.static_range(len(buffers)):
        view, row = place(ring, scratch, index, n)
        tma_store(view, [row, 0], buffers[n].index(stage))


@gluon.jit
def load_stage(
    ring: Operands,
    stage: gl.tensor,
    scratch: Scratch,
    index: gl.tensor,
    loaded: gl.shared_memory_descriptor,
    OTHER_BYTES: gl.constexpr,
) -> None:
    """Starts the opposite copy. The barrier `loaded` waits for it, and for `OTHER_BYTES` more."""
    UNUSED: gl.constexpr = (2 - len(ring.solve)) * 2 * CHUNK
    mbarrier.expect(loaded, ring.q.shape[1] * (TOKEN_BYTES - UNUSED) + OTHER_BYTES)
    buffers = in_order(ring)
    for n in gl.static_range(len(buffers)):
        view, row = place(ring, scratch, index, n)
        tma_load(view, [row, 0], loaded, buffers[n].index(stage))


@gluon.jit
def in_order(ring: Operands) -> tuple[gl.shared_memory_descriptor, ...]:
    return (ring.q, ring.k, ring.w, ring.qk, ring.decay) + ring.solve  # type: ignore[operator]


@gluon.jit
def place(ring: Operands, scratch: Scratch, index: gl.tensor, N: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The view and the row at which scratch holds the `N`-th operand of its `index`-th block."""
    BLOCK: gl.constexpr = ring.q.shape[1]
    WIDE_ROWS: gl.constexpr = BLOCK * TOKEN_BYTES // (2 * DIM)
    if N < 3:
        return scratch.wide, index * WIDE_ROWS + N * BLOCK
    else:
        return scratch.small, 2 * (index * WIDE_ROWS + 3 * BLOCK) + (N - 3) * (BLOCK // 4)
