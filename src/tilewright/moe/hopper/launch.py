"""The `hopper` backend's launches: four to seven, each of which starts while the one before it ends."""

from dataclasses import replace

import torch

from tilewright.gemm.common.arguments import operand_arguments
from tilewright.gemm.hopper.plan import LinearTile
from tilewright.gemm.problem import PLAIN
from tilewright.gemm.schedule import element_bytes
from tilewright.moe.common.arguments import ROW_BLOCK, MoeCall, grouped_work
from tilewright.moe.common.routing import RowBuffer
from tilewright.moe.common.work import TileTable
from tilewright.moe.hopper.gather import moe_gather
from tilewright.moe.hopper.kernel import Depth, moe_hopper
from tilewright.moe.hopper.plan import FEW_PLACES, GroupedProduct, MoeHopperPlan
from tilewright.moe.hopper.store import NextOrder
from tilewright.moe.problem import MoeProblem, Projection
from tilewright.primitives.gluon import tensor_map
from tilewright.runtime.device import registers_for
from tilewright.runtime.kernel import Kernel, Launch, TensorMap, constants
from tilewright.runtime.tensors import Buffer, cdiv

GATHER = Kernel(moe_gather, num_warps=1, pdl=True)


def list_launches(problem: MoeProblem, plan: MoeHopperPlan) -> list[Launch]:
    call, first, second = MoeCall(problem, plan.layout), problem.gate_up, problem.down
    tables = call.tables([x.tile.block_m for x in plan.gate_up])
    x, outer = (call.outer(problem.product_dtype(projection)) for projection in (first, second))
    inner, programs = (
        call.inner(outer.data.dtype),
        1 + problem.tokens * cdiv(plan.layout.outer_pitch, ROW_BLOCK),
    )

    def gather(programs: int, PLACES: int) -> Launch:
        """Both forms are compiled, so that a new batch size compiles only if it takes other tiles."""
        order = {"SLICE": plan.gate_up[0].tile.slice, "FORMAT": first.weight.format}
        args = call.routing(), tables, operand_arguments(problem.x), x
        return GATHER(programs, *args, **order, BLOCK=ROW_BLOCK, PLACES=PLACES)

    for_down = NextOrder(**constants(SLICE=plan.down[0].tile.slice, FORMAT=second.weight.format))
    in_order = NextOrder(**constants(SLICE=0, FORMAT=PLAIN))
    return [
        *call.sorts(pdl=True, runs=plan.sorts),
        gather(programs * plan.sorts, PLACES=0),
        gather(programs * (not plan.sorts), PLACES=FEW_PLACES),
        *(_product(call, first, *own, x, inner, for_down) for own in zip(plan.gate_up, tables, strict=True)),
        *(
            _product(call, second, *own, inner, outer, in_order)
            for own in zip(plan.down, tables, strict=True)
        ),
        call.combine(outer, pdl=True),
    ]


def _product(
    call: MoeCall,
    projection: Projection,
    product: GroupedProduct,
    table: TileTable,
    source: RowBuffer,
    target: RowBuffer,
    order: NextOrder,
) -> Launch:
    tile = product.tile
    registers = registers_for(tile.warpgroups, tile.resident)
    return Kernel(moe_hopper, num_warps=4 * tile.warpgroups, maxnreg=registers, pdl=True)(
        product.schedule.programs,
        *(_rows_map(call.problem, source, tile, max(tile.block_m >> n, 8)) for n in range(4)),
        _weight_map(call.problem, projection, product),
        operand_arguments(projection.weight),
        grouped_work(table, product.schedule),
        call.epilogue(projection, target),
        order,
        Depth(
            cdiv(projection.k, tile.block_k),
            call.problem.pairs,
            **constants(SPLITS=product.splits, TAIL=product.tail),
        ),
        HEIGHTS=product.heights,
        STAGES=product.stages,
        SLICE=tile.slice,
    )


def _rows_map(problem: MoeProblem, source: RowBuffer, tile: LinearTile, rows: int) -> TensorMap:
    """Sees the rows as [end, row, column], where each end has the `block_m` rows that come before it.

    So a box can stop at any row. Reading on would make all CTAs of a small batch want the same lines of L2.
    """
    pitch = 8 * source.vectors
    base = replace(source.data, offset=source.data.offset - 2 * tile.block_m * pitch)
    return tensor_map(
        base, (problem.pairs + 1, tile.block_m, pitch), (pitch, pitch, 1), (1, rows, tile.block_k)
    )


def _weight_map(problem: MoeProblem, projection: Projection, product: GroupedProduct) -> TensorMap:
    """Sees the weights as [expert, 16 rows, half, row, 16-bit elements]. The halves may be gate and up."""
    view, tile = projection.weight.codes, product.tile
    (experts, rows, width), size = view.spec.shape, view.spec.dtype.itemsize
    plane, pitch = (stride * size // 2 for stride in view.spec.strides[:2])
    steps = (
        (16, 8, 1)
        if projection.activation is None
        else (16, 1, 2)
        if problem.interleaved
        else (8, rows // 2, 1)
    )
    strides = (plane if experts > 1 else rows * pitch, *(step * pitch for step in steps), 1)
    box = (1, tile.block_n // 16, 2, 8, int(tile.block_k * element_bytes(projection.weight)) // 2)
    base = Buffer(view.position, view.spec.dtype if projection.weight.format == PLAIN else torch.int16)
    return tensor_map(base, (experts, rows // 16, 2, 8, width * size // 2), strides, box)
