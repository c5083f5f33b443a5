"""Moves a chunk's prepared operands between a stage and its place in scratch.

Scratch is seen as rows of 32 bf16s. A place has the factors, then qk, and then the parts of the solve.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.per_head.stages import HeadStage
from tilewright.primitives.gluon import barrier, tma_load, tma_store

place_bytes = gluon.constexpr_function(plan.head_chunk_bytes)


class OperandMaps(NamedTuple):
    """Two views of scratch, which differ only in their boxes."""

    factors: gl.tensor
    squares: gl.tensor


@gluon.jit
def store_operands(
    maps: OperandMaps, place: gl.tensor, stage: HeadStage, form: Form, precise: gl.tensor
) -> None:
    row = place * (place_bytes(form.SOLVE_PARTS) // (2 * CHUNK))
    squares = row + stage.factors.shape[0]
    fence_async_shared()
    barrier()
    tma_store(maps.factors, [row, 0], stage.factors)
    tma_store(maps.squares, [squares, 0], stage.qk)
    tma_store(maps.squares, [squares + CHUNK, 0], stage.solve)
    if form.SOLVE_PARTS == 2 and precise:
        tma_store(maps.squares, [squares + 2 * CHUNK, 0], stage.solve_rest)


@gluon.jit
def load_operands(
    maps: OperandMaps, place: gl.tensor, stage: HeadStage, form: Form, full: gl.shared_memory_descriptor
) -> None:
    row = place * (place_bytes(form.SOLVE_PARTS) // (2 * CHUNK))
    squares = row + stage.factors.shape[0]
    tma_load(maps.factors, [row, 0], full, stage.factors)
    tma_load(maps.squares, [squares, 0], full, stage.qk)
    tma_load(maps.squares, [squares + CHUNK, 0], full, stage.solve)
    if form.SOLVE_PARTS == 2:
        tma_load(maps.squares, [squares + 2 * CHUNK, 0], full, stage.solve_rest)
