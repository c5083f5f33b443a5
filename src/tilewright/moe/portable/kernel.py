"""A grouped product in plain Triton."""

import triton
import triton.language as tl

from tilewright.gemm.common.operands import OperandArguments, multiply_tiles
from tilewright.moe.common.finish import ExpertEpilogue, activate, load_factors, weight_row, with_factors
from tilewright.moe.common.routing import row_pointers
from tilewright.moe.common.work import GroupedWork, count_tiles, expert_tile_at


@triton.jit
def moe_portable(
    x: OperandArguments,
    weight: OperandArguments,
    sources: tl.tensor,
    work: GroupedWork,
    epilogue: ExpertEpilogue,
    k_tiles: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Computes either product on a persistent grid. The first gathers its rows of x through `sources`."""
    tiles = count_tiles(work)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        tile, own = expert_tile_at(work, index, tiles), tl.arange(0, work.BLOCK_M)[:, None]
        row, channel = tile.first_row + own, tile.n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        if not epilogue.GATED:
            source = tl.where(own < tile.rows, row, x.rows)
        else:
            source = tl.where(own < tile.rows, tl.load(sources + row, own < tile.rows), x.rows)
            channel = tl.where(
                channel < weight.rows, weight_row(epilogue, channel // 2, channel % 2), channel
            )
        sums = multiply_tiles(
            x, weight, source, channel[:, None], 0, k_tiles.to(tl.int32), BLOCK_K, OPERAND, tile.expert
        )
        values = with_factors(
            sums, load_factors(epilogue, tile.expert, channel[None, :], channel[None, :] < weight.rows)
        )
        if epilogue.GATED:
            gate, up = values.reshape(work.BLOCK_M, BLOCK_N // 2, 2).split()
            values = activate(epilogue, gate, up)
        column = tile.n_tile * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
        inside = (own < tile.rows) & (column < epilogue.target.vectors * 8)
        tl.store(row_pointers(epilogue.target, row, column), values, inside)
