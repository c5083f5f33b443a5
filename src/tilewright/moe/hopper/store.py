"""Finishes a tile of a grouped product, whose sums are [weight rows, token rows].

TMA deals the rows of `gate_up` in turns of 8 for gates and 8 for ups, so a thread holds both of a column's.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gemm.hopper.activations import permute, permuted_index
from tilewright.moe.common.finish import ExpertEpilogue, activate, weight_row, with_factors
from tilewright.moe.common.routing import row_pointers
from tilewright.moe.common.work import ExpertTile
from tilewright.primitives.warp_matrices import renamed

STRIP_BYTES = gl.constexpr(1024)
"""What each warp transposes through shared memory at a time."""


class NextOrder(NamedTuple):
    """The slice and the weight's format of the product that reads the result."""

    SLICE: gl.constexpr
    FORMAT: gl.constexpr


@gluon.jit
def rows_in_tile(epilogue: ExpertEpilogue, n_tile: gl.tensor, own: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The weight's row that each of a tile's `own` rows holds, and whether there is one."""
    BLOCK_N: gl.constexpr = own.shape[0]
    if not epilogue.GATED:
        return n_tile * BLOCK_N + own, n_tile * BLOCK_N + own < epilogue.width
    else:
        column = n_tile * (BLOCK_N // 2) + own // 16 * 8 + own % 8
        return weight_row(epilogue, column, own // 8 % 2), column < epilogue.width


@gluon.jit
def finish_piece(
    epilogue: ExpertEpilogue,
    order: NextOrder,
    tile: ExpertTile,
    sums: gl.tensor,
    factors: gl.tuple,
    FIRST: gl.constexpr,
) -> None:
    """`factors` are columns in the layout of any product. The piece starts at the tile's row `FIRST`."""
    BLOCK_N: gl.constexpr = sums.shape[0]
    HEIGHT: gl.constexpr = sums.shape[1]
    values = with_factors(sums, [as_column(x, sums) for x in factors])
    if epilogue.GATED:
        gate, up = values.reshape(BLOCK_N // 16, 2, 8, HEIGHT).permute(0, 2, 3, 1).split()
        values = activate(epilogue, gate, up).reshape(BLOCK_N // 2, HEIGHT)
        column = gl.arange(0, BLOCK_N // 2, gl.SliceLayout(1, values.type.layout))[:, None]
        values = gl.where(tile.n_tile * (BLOCK_N // 2) + column < epilogue.width, values, 0.0)  # K's padding
    store_strips(epilogue, order, tile, values.to(epilogue.target.data.dtype.element_ty), FIRST)


@gluon.jit
def as_column(x: gl.tensor, sums: gl.tensor) -> gl.tensor:
    if len(x.shape) == 0:
        return x
    else:
        return renamed(x, gl.SliceLayout(1, sums.type.layout))[:, None]


@gluon.jit
def store_strips(
    epilogue: ExpertEpilogue, order: NextOrder, tile: ExpertTile, values: gl.tensor, FIRST: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = values.shape[0]
    HEIGHT: gl.constexpr = values.shape[1]
    if STRIP_BYTES * gl.num_warps() < 2 * WIDTH * HEIGHT:
        upper, lower = values.reshape(WIDTH, 2, HEIGHT // 2).permute(0, 2, 1).split()
        store_strips(epilogue, order, tile, upper, FIRST)
        store_strips(epilogue, order, tile, lower, FIRST + HEIGHT // 2)
    else:
        rows = values.permute(1, 0)
        if order.FORMAT != "plain" and WIDTH < order.SLICE:  # a part of a slice has no vectors
            column = gl.arange(0, WIDTH, gl.SliceLayout(0, rows.type.layout))
            store_rows(
                epilogue,
                tile,
                rows,
                FIRST,
                permuted_index(tile.n_tile * WIDTH + column, order.SLICE, order.FORMAT),
            )
        else:
            if order.FORMAT != "plain":
                rows = permute(rows, order.SLICE, order.FORMAT)
            LAYOUT: gl.constexpr = gl.BlockedLayout(
                [1, 8], [256 // WIDTH, WIDTH // 8], [gl.num_warps(), 1], [1, 0]
            )
            column = tile.n_tile * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
            store_rows(epilogue, tile, gl.convert_layout(rows, LAYOUT), FIRST, column)


@gluon.jit
def store_rows(
    epilogue: ExpertEpilogue, tile: ExpertTile, rows: gl.tensor, FIRST: gl.constexpr, column: gl.tensor
) -> None:
    own = FIRST + gl.arange(0, rows.shape[0], gl.SliceLayout(1, rows.type.layout))[:, None]
    inside = (own < tile.rows) & (column[None, :] < epilogue.target.vectors * 8)
    gl.store(row_pointers(epilogue.target, tile.first_row + own, column[None, :]), rows, inside)
