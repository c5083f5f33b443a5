"""A block's sums over the value channels, which are the same for both kinds of gate.

The results have a row for each key channel or for each reader's token, and a warp has 16 rows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kda.backward.hopper.blocks import WARPS, Sources
from tilewright.kda.backward.hopper.factors import BLOCK, LOG_DECAY, Q_FACTOR
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.primitives.pipeline import arrive, state_at
from tilewright.primitives.strided import Strided, element
from tilewright.primitives.varlen import Span
from tilewright.primitives.warp_matrices import TILE, filled, gram, indices, matrix_layout, renamed

BY_BLOCK = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, BLOCK.value, 16]))
BY_READERS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, 2 * BLOCK.value, 16]))
"""The layouts of products with a column for each token, and with one for each token of either reader."""
BY_COLUMN, BY_ROW = (gl.constexpr(gl.SliceLayout(axis, BY_BLOCK.value)) for axis in range(2))


class StateTerms(NamedTuple):
    """The gradients that come through the block's two states, before any decay."""

    q: gl.tensor
    k: gl.tensor
    """k's as a reader."""
    writer: gl.tensor
    whole: gl.tensor
    """[warps, 16, 1]: the gradient of each channel's decay over the whole block."""


@gluon.jit
def pair_gradients(
    sources: Sources, factors: gl.shared_memory_descriptor, d_beta: Strided, block: Span, head: gl.tensor
) -> gl.tensor:
    """The gradient of each reader's product with each writer. It also stores beta's gradient."""
    pairs = warpgroup_mma_wait(0, deps=[product(sources.d_readings, sources.u.permute([1, 0]), BY_BLOCK)])
    token = gl.arange(0, 2 * BLOCK, BY_ROW) - BLOCK  # of k's rows
    own = gl.sum(gl.where(token[:, None] == columns(), pairs, 0.0), 1)
    own *= factors.slice(LOG_DECAY, 2 * BLOCK).load(BY_ROW)  # whose second half is `BETA_FACTOR`
    target = element(d_beta, block.batch, block.start + token, head, 0)
    gl.store(target, own, (token >= 0) & (token < block.end - block.start))
    return pairs * factors.slice(Q_FACTOR, 2 * BLOCK).load(BY_ROW)[:, None]


@gluon.jit
def meet_states(sources: Sources, read_factors: gl.shared_memory_descriptor, count: gl.tensor) -> StateTerms:
    """Takes the products with both states, and releases the sources. `read_factors` has both readers'."""
    read = product(sources.state.permute([1, 0]), sources.d_readings.permute([1, 0]), BY_READERS)
    written = product(sources.d_state.permute([1, 0]), sources.u.permute([1, 0]), BY_BLOCK)
    square = filled(0.0, TILE, TILE)
    for first in gl.static_range(0, DIM, TILE):
        square = gram(read_tile(sources.state, first), read_tile(sources.d_state, first), square)
    _, i, j = indices(square)
    whole = gl.sum(gl.where(i == j, square, 0.0), 2, keep_dims=True)
    read, written = warpgroup_mma_wait(0, deps=[read, written])
    arrive(sources.empty, state_at(sources.empty, count))

    read *= read_factors.load(gl.SliceLayout(0, BY_READERS))[None, :]
    q, k = read.reshape(DIM, 2, BLOCK).permute(0, 2, 1).split()
    return StateTerms(renamed(q, BY_BLOCK), renamed(k, BY_BLOCK), written, whole)


@gluon.jit
def product(
    left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Starts `left @ right`."""
    COLUMNS: gl.constexpr = right.shape[1]
    return warpgroup_mma(
        left, right, gl.zeros([DIM, COLUMNS], gl.float32, LAYOUT), use_acc=False, is_async=True
    )


@gluon.jit
def columns() -> gl.tensor:
    return gl.arange(0, BLOCK, BY_COLUMN)[None, :]


@gluon.jit
def read_tile(rows: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tensor:
    """Loads 16 rows, transposed, so that each warp gets a square of its own channels."""
    flat = filled(0.0, TILE, TILE).reshape(DIM, TILE)
    return by_warps(rows.slice(FIRST, TILE).permute([1, 0]).load(flat.type.layout))


@gluon.jit
def by_warps(x: gl.tensor) -> gl.tensor:
    """Views a product as a matrix for each warp."""
    return renamed(x.reshape(WARPS, TILE, x.shape[1]), matrix_layout(WARPS))
