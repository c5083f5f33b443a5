"""Packs a call's buffers into the arguments of the shared kernels, and describes their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.epilogues.api import IDENTITY
from tilewright.moe.common.finish import ExpertEpilogue
from tilewright.moe.common.routing import Routing, RowBuffer, moe_combine, moe_sort
from tilewright.moe.common.work import GroupedWork, TileTable
from tilewright.moe.problem import MoeInputs, MoeProblem, Projection
from tilewright.moe.schedule import ProductSchedule, ScratchLayout
from tilewright.primitives.matrices import Matrix, in_vectors
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import Buffer, View, cdiv

SCRATCH, OUT = len(MoeInputs._fields), len(MoeInputs._fields) + 1
ROW_BLOCK = 512
"""The columns of a token that one program gathers or combines."""
FEW_PAIRS, SORT_BLOCK = 1024, 8192


class MoeCall(NamedTuple):
    """A problem, and stand-ins for its tensors."""

    problem: MoeProblem
    layout: ScratchLayout

    def routing(self) -> Routing:
        problem, layout = self
        return Routing(
            ids=_scalars(problem.expert_ids),
            **{
                name: scratch(torch.int32, getattr(layout, name))
                for name in ("positions", "sources", "extents")
            },
            **{name: getattr(problem, name) for name in ("tokens", "top_k", "experts")},
            PADDED_K=tl.constexpr(problem.padded_k),
        )

    def tables(self, heights: Sequence[int]) -> tuple[TileTable, ...]:
        """`heights` is each class's `block_m`, in rising order."""
        limits = [0, *heights[:-1], self.problem.pairs]
        return tuple(
            TileTable(scratch(torch.int32, offset), limits[n], limits[n + 1], tl.constexpr(heights[n]))
            for n, offset in enumerate(self.layout.tables)
        )

    def inner(self, dtype: torch.dtype) -> RowBuffer:
        return RowBuffer(scratch(dtype, self.layout.inner), self.layout.inner_pitch // 8)

    def outer(self, dtype: torch.dtype) -> RowBuffer:
        return RowBuffer(scratch(dtype, self.layout.outer), self.layout.outer_pitch // 8)

    def epilogue(self, projection: Projection, target: RowBuffer) -> ExpertEpilogue:
        scales, bias, gated = projection.row_scales, projection.bias, projection.activation is not None
        return ExpertEpilogue(
            row_scales=scales and _scalars(scales),
            bias=bias and _scalars(bias),
            target=target,
            width=projection.width,
            **constants(SCALED=scales is not None, BIASED=bias is not None, GATED=gated),
            **constants(
                INTERLEAVED=gated and self.problem.interleaved, GRAPH=projection.activation or IDENTITY
            ),
        )

    def sorts(self, pdl: bool, runs: bool = True) -> list[Launch]:
        """The sort for a few pairs and that for many. At most one has programs, but both get compiled."""
        experts, few = self.problem.experts * runs, self.problem.pairs <= FEW_PAIRS
        return [
            Kernel(moe_sort, pdl, num_warps=8)(experts * few, self.routing(), BLOCK=FEW_PAIRS, PDL=pdl),
            Kernel(moe_sort, pdl, num_warps=32)(
                experts * (not few), self.routing(), BLOCK=SORT_BLOCK, PDL=pdl
            ),
        ]

    def combine(self, source: RowBuffer, pdl: bool) -> Launch:
        problem = self.problem
        vectors, vector = in_vectors(problem.down.width, problem.out_dtype)
        args = (
            self.routing(),
            _scalars(problem.expert_weights),
            source,
            Buffer(OUT, problem.out_dtype),
            vectors,
        )
        programs = problem.tokens * cdiv(problem.down.width, ROW_BLOCK)
        return Kernel(moe_combine, pdl, num_warps=1)(
            programs, *args, VECTOR=vector.value, BLOCK=ROW_BLOCK, SPLITS=self.layout.splits, PDL=pdl
        )


def scratch(dtype: torch.dtype, offset: int) -> Buffer:
    return Buffer(SCRATCH, dtype, offset=offset)


def grouped_work(table: TileTable, schedule: ProductSchedule) -> GroupedWork:
    order = schedule.order._replace(runs=tl.constexpr(schedule.order.runs))  # one run then costs no divisions
    return GroupedWork(table.entries, schedule.n_tiles, order, table.BLOCK_M)


def _scalars(view: View) -> Matrix:
    """A matrix that is read an element at a time. Neither its strides nor its address select a binary."""
    pitch, step = view.spec.strides
    return Matrix(Buffer(view.position, view.spec.dtype, aligned=False), None, pitch, step, tl.constexpr(1))
