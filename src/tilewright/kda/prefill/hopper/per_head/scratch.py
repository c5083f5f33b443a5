"""Moves a chunk's prepared operands between a stage and its place in scratch.

Scratch is seen as rows of 32 bf16s. A place has the factors, then qk, and then the parts of the solve.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.per_head.stages import HeadStage
from tilewright.kda.prefill.hopper.sync_flags import PREPARED
from tilewright.primitives.gluon import tma_load

place_bytes = gluon.constexpr_function(plan.head_chunk_bytes)


class OperandMaps(NamedTuple):
    """Two views of scratch, which differ only in their boxes."""

    factors: gl.tensor
    squares: gl.tensor


@gluon.jit
def flag_of(
    sync_flags: gl.tensor, pass_: WorkspacePass, key_head: gl.tensor, chunk_index: gl.tensor
) -> gl.tensor:
    """Points at the flag which says that a chunk is prepared, for all the value heads of a group."""
    return sync_flags + PREPARED + (key_head * (pass_.end - pass_.first).to(gl.int32) + chunk_index)


@gluon.jit
def store_operands(
    scratch: gl.tensor, place: gl.tensor, stage: HeadStage, form: Form, precise: gl.tensor
) -> None:
    """A lone warp's plain stores. After TMA's, it could not reuse the stage until they had reached L2."""
    start = scratch + place * (place_bytes(form.SOLVE_PARTS) // 2)
    squares = start + stage.factors.shape[0] * CHUNK
    store_rows(start, stage.factors)
    store_rows(squares, stage.qk)
    store_rows(squares + CHUNK * CHUNK, stage.solve)
    if form.SOLVE_PARTS == 2 and precise:
        store_rows(squares + 2 * CHUNK * CHUNK, stage.solve_rest)


@gluon.jit
def store_rows(target: gl.tensor, tile: gl.shared_memory_descriptor) -> None:
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
    row, column = (
        gl.arange(0, tile.shape[0], gl.SliceLayout(1, ROWS)),
        gl.arange(0, CHUNK, gl.SliceLayout(0, ROWS)),
    )
    gl.store(target + (row[:, None] * CHUNK + column[None, :]), tile.load(ROWS))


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
