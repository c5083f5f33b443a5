"""Packs a call's buffers into the arguments that the shared device functions take."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.epilogues.api import IDENTITY
from tilewright.epilogues.graph import Graph
from tilewright.gemm.problem import Factor, Problem, View
from tilewright.gemm.schedule import Schedule
from tilewright.gemm.stages.ending import Ending, linear_reduce
from tilewright.gemm.stages.factors import Source
from tilewright.gemm.stages.matrices import Matrix
from tilewright.gemm.stages.work import Work
from tilewright.runtime.kernel import Kernel, Launch
from tilewright.runtime.tensors import VECTOR_BYTES, Buffer, cdiv

REDUCE_BLOCK = 512


@dataclass(frozen=True)
class Places:
    indices: tuple[int, ...]


class Call(NamedTuple):
    """A problem, and stand-ins for its tensors. A program takes the inputs, scratch, and then the outputs."""

    problem: Problem
    schedule: Schedule
    inputs: int

    def scratch(self, dtype: torch.dtype, offset: int = 0) -> Buffer:
        return Buffer(self.inputs, dtype, offset=offset)

    def work(self) -> Work:
        s = self.schedule
        return Work(s.m_tiles, s.n_tiles, s.order, s.splits, s.turns, s.share, s.steps)

    def ending(self) -> Ending:
        """That of the product's kernel. If K is split, it only stores the sums."""
        if self.schedule.parts == 1:
            return self._last_ending()
        return self._ending(IDENTITY, (), [self.scratch(torch.float32)])

    def reduction(self, channels: int, overlap: bool) -> list[Launch]:
        """The launch that ends a split product, or none. `channels` is the width of a tile."""
        if self.schedule.parts == 1:
            return []
        sums = (self.scratch(torch.float32), self.work(), self.schedule.parts, self._last_ending())
        args = (*sums, *map(tl.constexpr, (channels, REDUCE_BLOCK, overlap)))
        kernel = Kernel(linear_reduce, num_warps=4, **{"launch_pdl": True} if overlap else {})
        return [Launch(kernel, self.problem.m * cdiv(self.problem.n, REDUCE_BLOCK), args)]

    def _last_ending(self) -> Ending:
        problem = self.problem
        outputs = [Buffer(self.inputs + 1 + n, problem.out_dtype) for n in range(len(problem.graph.outputs))]
        return self._ending(problem.graph, problem.operands, outputs)

    def _ending(self, graph: Graph, operands: tuple[View | float, ...], outputs: list[Buffer]) -> Ending:
        numbers: list[float] = []
        matrices: list[Matrix] = []
        places = []
        for operand in operands:
            if isinstance(operand, View):
                places.append(len(matrices))
                matrices.append(matrix(operand, broadcast=True))
            else:
                places.append(~len(numbers))
                numbers.append(operand)
        sizes = self.problem.m, *in_vectors(self.problem.n, self.problem.out_dtype)
        constants = tl.constexpr(graph), tl.constexpr(Places(tuple(places)))
        return Ending(tuple(numbers), tuple(matrices), tuple(outputs), *sizes, *constants)


def in_vectors(count: int, dtype: torch.dtype) -> tuple[int, tl.constexpr]:
    """A count of whole vectors, and their width; which is 1 if nothing wider divides it."""
    width = VECTOR_BYTES // dtype.itemsize
    return (count, tl.constexpr(1)) if count % width else (count // width, tl.constexpr(width))


def matrix(view: View, broadcast: bool = False) -> Matrix:
    spec, step = view.spec, view.spec.strides[1]
    pitch, vector = in_vectors(spec.strides[0], spec.dtype)
    return Matrix(
        Buffer(view.position, spec.dtype, spec.aligned),
        None if broadcast and pitch == 0 else pitch,
        None if broadcast and step == 0 else tl.constexpr(1) if step == 1 else step,
        vector,
    )


def source(factor: Factor) -> Source:
    (rows, width), scales = factor.codes.spec.shape, factor.scales and matrix(factor.scales)
    sizes = rows, *in_vectors(width, factor.codes.spec.dtype)
    return Source(matrix(factor.codes), scales, *sizes, tl.constexpr(factor.format))
