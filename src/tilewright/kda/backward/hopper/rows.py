"""Reads and writes a block's rows in global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.backward.activation_gradients import without_part_along
from tilewright.kda.backward.hopper.blocks import ROWS
from tilewright.kda.backward.hopper.factors import BLOCK
from tilewright.kda.common.rows import store_rows
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.primitives.gluon import pinned, widened
from tilewright.primitives.strided import Strided, element
from tilewright.primitives.varlen import Sequences, Span, clear_padding


@gluon.jit
def store_through_norm(
    target: Strided, block: Span, head: gl.tensor, x: gl.tensor, d_x: gl.tensor, NORMALIZE: gl.constexpr
) -> None:
    """Stores the gradient of q or k. `d_x` holds the norm constant."""
    store_block(target, block, head, without_part_along(widened(x), widened(d_x), 1) if NORMALIZE else d_x)


@gluon.jit
def store_block(target: Strided, block: Span, head: gl.tensor, rows: gl.tensor) -> None:
    token, channel = coordinates(DIM)
    store_rows(target, block, head, token, channel, DIM, rows)


@gluon.jit
def clear_block(
    target: Strided, sequences: Sequences, block: Span, head: gl.tensor, WIDTH: gl.constexpr
) -> None:
    """Zeroes a share of the rows that belong to no sequence, which the block's index selects."""
    token, channel = coordinates(WIDTH)
    pitch = target.strides.row * target.strides.vector
    clear_padding(sequences, element(target, 0, 0, head, 0), pitch, block.chunk_index, token, channel, WIDTH)


@gluon.jit
def coordinates(WIDTH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    token, channel = (
        gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS)),
        gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS)),
    )
    return pinned(token)[:, None], channel[None, :]
