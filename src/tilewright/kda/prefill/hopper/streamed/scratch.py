"""Where streamed operands lie, in scratch and in the scan's shared memory.

A chunk has q, k, w, qk, the parts of solve, decay, and last, if the call may need them, the operands of its
first half.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form, OperandTargets
from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.operands import FLAT, SWIZZLED, SharedOperands
from tilewright.primitives.gluon import reinterpret
from tilewright.primitives.pipeline import stacked

WIDE_BYTES, SQUARE_BYTES = gl.constexpr(plan.WIDE_BYTES), gl.constexpr(plan.SQUARE_BYTES)
SQUARES_AT, DECAY_BYTES = gl.constexpr(3 * plan.WIDE_BYTES), gl.constexpr(plan.DECAY_BYTES)
STAGE_BYTES = gl.constexpr(plan.STAGE_BYTES)
IMAGE = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=16, rank=3))
IMAGE_ROW = gl.constexpr(256)
"""Elements: the most that a row of a TMA box can have."""


class Scratch(NamedTuple):
    data: gl.tensor
    form: Form
    CHUNK_BYTES: gl.constexpr
    LOADED_BYTES: gl.constexpr
    """The bytes of a chunk that TMA loads: all but the operands of its first half."""


@gluon.jit
def targets_at(scratch: Scratch, chunk_index: gl.tensor, own_index: gl.tensor) -> OperandTargets:
    """Pointers to a chunk's operands. The halfway operands are read late, so they are never in the ring."""
    start = scratch.data + chunk_index * scratch.CHUNK_BYTES
    own = scratch.data + own_index * scratch.CHUNK_BYTES
    DECAY_AT: gl.constexpr = scratch.LOADED_BYTES - DECAY_BYTES
    HALFWAY_AT: gl.constexpr = scratch.LOADED_BYTES
    return OperandTargets(
        pointer(start, 0, gl.bfloat16),
        pointer(start, WIDE_BYTES, gl.bfloat16),
        pointer(start, 2 * WIDE_BYTES, gl.bfloat16),
        pointer(start, SQUARES_AT, gl.bfloat16),
        pointer(start, SQUARES_AT + SQUARE_BYTES, gl.bfloat16),
        pointer(start, SQUARES_AT + 2 * SQUARE_BYTES, gl.bfloat16),
        pointer(start, DECAY_AT, gl.float32),
        pointer(own, HALFWAY_AT, gl.bfloat16),
        pointer(own, HALFWAY_AT + WIDE_BYTES // 2, gl.float32),
    )


@gluon.jit
def pointer(start: gl.tensor, OFFSET: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    return (start + OFFSET).to(gl.pointer_type(dtype))


@gluon.jit
def allocate_images(STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates the operands' stages.

    A stage is an image of a chunk in scratch, so that one TMA instruction fills it. Each such instruction
    costs 200 cycles.
    """
    return gl.allocate_shared_memory(gl.bfloat16, [STAGES, STAGE_BYTES // (2 * CHUNK), CHUNK], SWIZZLED)


@gluon.jit
def image_of(images: gl.shared_memory_descriptor, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return view(images, stage, 0, gl.bfloat16, [1, STAGE_BYTES // (2 * IMAGE_ROW), IMAGE_ROW], IMAGE)


@gluon.jit
def stage_of(
    images: gl.shared_memory_descriptor, stage: gl.tensor, SOLVE_PARTS: gl.constexpr
) -> SharedOperands:
    SQUARES: gl.constexpr = SQUARES_AT + SQUARE_BYTES
    solve = [view(images, stage, SQUARES, gl.bfloat16, [CHUNK, CHUNK], SWIZZLED)]
    if SOLVE_PARTS == 2:
        solve = [solve[0], view(images, stage, SQUARES + SQUARE_BYTES, gl.bfloat16, [CHUNK, CHUNK], SWIZZLED)]
    return SharedOperands(
        view(images, stage, 0, gl.bfloat16, [CHUNK, DIM], SWIZZLED),
        view(images, stage, WIDE_BYTES, gl.bfloat16, [CHUNK, DIM], SWIZZLED),
        view(images, stage, 2 * WIDE_BYTES, gl.bfloat16, [CHUNK, DIM], SWIZZLED),
        view(images, stage, SQUARES + SOLVE_PARTS * SQUARE_BYTES, gl.float32, [DIM], FLAT),
        view(images, stage, SQUARES_AT, gl.bfloat16, [CHUNK, CHUNK], SWIZZLED),
        solve,
    )


@gluon.jit
def view(
    images: gl.shared_memory_descriptor,
    stage: gl.tensor,
    OFFSET: gl.constexpr,
    dtype: gl.constexpr,
    SHAPE: gl.constexpr,
    layout: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """Views some bytes of a stage as a tensor. `OFFSET` must be a multiple of their number."""
    SIZE: gl.constexpr = size_in_bytes(dtype, SHAPE)
    ALL: gl.constexpr = stacked(images.shape[0] * STAGE_BYTES // SIZE, SHAPE)
    return reinterpret(images, dtype, ALL, layout).index(stage * (STAGE_BYTES // SIZE) + OFFSET // SIZE)


@gluon.constexpr_function
def size_in_bytes(dtype: gl.dtype, shape: list[int]) -> int:
    return math.prod(shape) * dtype.primitive_bitwidth // 8
