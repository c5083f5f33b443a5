"""Allocates and enqueues the `hopper` backend's kernels: two for each slab."""

from collections.abc import Iterator

import torch
import triton.language as tl

from tilewright.kda.hopper.operands import CHUNK, TILE
from tilewright.kda.hopper.plan import DIM, HopperPlan, row_pitch
from tilewright.kda.hopper.prepare import kda_prepare
from tilewright.kda.hopper.scan import WIDTH, kda_scan
from tilewright.kda.problem import Inputs, Outputs, Problem
from tilewright.kda.stages.arguments import Arguments, schedule
from tilewright.runtime.launch import Kernel, Launch, TensorMap


class Launches:
    def __init__(self, problem: Problem, plan: HopperPlan) -> None:
        self._plan = plan
        self._arguments = Arguments(problem)
        self._schedule = schedule(problem, plan.slabs)
        self._heads = problem.value_heads
        self._matrix = (problem.batch * problem.tokens, problem.value_heads * DIM)
        self._v_pitch = row_pitch(problem.specs.v)
        self._stages = tl.constexpr(plan.stages)
        self._prepare = Kernel(kda_prepare, num_warps=plan.block // CHUNK.value, maxnreg=128)
        self._scan = Kernel(kda_scan, num_warps=4, maxnreg=128)

    def __call__(self, inputs: Inputs[torch.Tensor], outputs: Outputs) -> Iterator[Launch]:
        plan, arguments, out = self._plan, self._arguments, outputs.out
        scratch = out.new_empty(plan.slabs.scratch_bytes // 2, dtype=torch.bfloat16)
        rows = plan.slabs.operand_bytes // (2 * DIM)
        wide = TensorMap(scratch, (rows, DIM), (DIM, 1), (plan.block, DIM), TILE.value)
        small = TensorMap(scratch, (2 * rows, 64), (64, 1), (plan.block // 4, 64), TILE.value)

        box = (plan.block, WIDTH.value)
        out_map = TensorMap(out, self._matrix, (self._matrix[1], 1), box, TILE.value)
        if self._v_pitch is None:
            out.copy_(inputs.v)  # the scan reads each block before it writes it
            v_map = out_map
        else:
            v_map = TensorMap(inputs.v, self._matrix, (self._v_pitch, 1), box, TILE.value)

        tokens, sequences = arguments.tokens(inputs), arguments.sequences(inputs)
        states = arguments.states(inputs, outputs, arguments.carry(scratch, plan.slabs))
        scan = (wide, small, v_map, out_map, out, states, sequences, self._heads)
        for slab, blocks, pieces in self._schedule:
            yield self._prepare, blocks, (wide, small, tokens, sequences, slab, out)
            yield self._scan, pieces * (DIM // WIDTH.value), (*scan, slab, self._stages)
