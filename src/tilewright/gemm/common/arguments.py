"""Packs a call's buffers into the arguments that the shared device functions take."""

from typing import NamedTuple

import torch

from tilewright.epilogues.api import IDENTITY
from tilewright.epilogues.store import EpilogueArguments, epilogue_arguments
from tilewright.gemm.common.operands import OperandArguments
from tilewright.gemm.common.reduce import linear_reduce
from tilewright.gemm.common.work import LinearWork
from tilewright.gemm.problem import LinearProblem, MatmulOperand
from tilewright.gemm.schedule import TileSchedule
from tilewright.primitives.matrices import in_vectors, matrix
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import Buffer, cdiv

REDUCE_BLOCK = 512


class LinearCall(NamedTuple):
    """A problem, and stand-ins for its tensors. A program takes the inputs, scratch, and then the outputs."""

    problem: LinearProblem
    schedule: TileSchedule

    def scratch(self, dtype: torch.dtype, offset: int = 0) -> Buffer:
        return Buffer(self.problem.inputs, dtype, offset=offset)

    def work(self) -> LinearWork:
        return LinearWork(**{name: getattr(self.schedule, name) for name in LinearWork._fields})

    def epilogue(self) -> EpilogueArguments:
        """The epilogue arguments of the product's kernel. If K is split, it only stores the sums."""
        if self.schedule.parts == 1:
            return self._last_epilogue()
        return epilogue_arguments(IDENTITY, (), [self.scratch(torch.float32)], self.problem.m, self.problem.n)

    def reduction(self, block_n: int, pdl: bool) -> list[Launch]:
        """The launch that ends a split product, or none. `block_n` is the width of a tile."""
        if self.schedule.parts == 1:
            return []
        args = self.scratch(torch.float32), self.work(), self.schedule.parts, self._last_epilogue()
        kernel, programs = Kernel(linear_reduce, num_warps=4, pdl=pdl), cdiv(self.problem.n, REDUCE_BLOCK)
        return [kernel(self.problem.m * programs, *args, BLOCK_N=block_n, BLOCK=REDUCE_BLOCK, PDL=pdl)]

    def _last_epilogue(self) -> EpilogueArguments:
        problem, first = self.problem, self.problem.inputs + 1
        outputs = [Buffer(first + n, problem.out_dtype) for n in range(len(problem.graph.outputs))]
        return epilogue_arguments(problem.graph, problem.operands, outputs, problem.m, problem.n)


def operand_arguments(operand: MatmulOperand) -> OperandArguments:
    """A stack of matrices has a plane for each."""
    (*_, rows, width), scales = operand.codes.spec.shape, operand.scales and matrix(operand.scales)
    vectors, vector = in_vectors(width, operand.codes.spec.dtype)
    fixed = constants(VECTOR=vector.value, FORMAT=operand.format, GROUP=operand.group)
    return OperandArguments(matrix(operand.codes), scales, rows, vectors, **fixed)
