"""Allocates and enqueues the `triton` backend's kernels: two for each slab."""

from collections.abc import Iterator

import torch
import triton.language as tl

from tilewright.kda.portable.operands import Tiles
from tilewright.kda.portable.plan import PortablePlan, tile_for
from tilewright.kda.portable.prepare import kda_portable_prepare
from tilewright.kda.portable.scan import kda_portable_scan
from tilewright.kda.problem import Inputs, Outputs, Problem
from tilewright.kda.slabs import cdiv
from tilewright.kda.stages.arguments import Arguments, schedule
from tilewright.kda.stages.strided import Strided, strides_of
from tilewright.runtime.launch import Kernel, Launch


class Launches:
    def __init__(self, problem: Problem, plan: PortablePlan) -> None:
        self._plan = plan
        self._arguments = Arguments(problem)
        self._schedule = schedule(problem, plan.slabs)
        self._heads = problem.value_heads
        self._parts = cdiv(problem.value_dim, plan.value_tile)
        self._v_strides = strides_of(problem.specs.v)
        sizes = (problem.key_dim, problem.value_dim, tile_for(problem.value_dim))
        tiles = (plan.key_tile, plan.key_slice, plan.value_tile, plan.precision)
        self._tiles = Tiles(*map(tl.constexpr, sizes + tiles))
        self._prepare = Kernel(kda_portable_prepare, num_warps=1)
        self._scan = Kernel(kda_portable_scan, num_warps=plan.scan_warps, num_stages=plan.scan_stages)

    def __call__(self, inputs: Inputs[torch.Tensor], outputs: Outputs) -> Iterator[Launch]:
        arguments, dtype, out = self._arguments, self._plan.operand_dtype, outputs.out
        scratch = out.new_empty(self._plan.slabs.scratch_bytes // dtype.itemsize, dtype=dtype)
        tokens, sequences = arguments.tokens(inputs), arguments.sequences(inputs)
        states = arguments.states(inputs, outputs, arguments.carry(scratch, self._plan.slabs))
        scan = (scratch, Strided(inputs.v, self._v_strides), out, states, sequences, self._heads)
        for slab, chunks, pieces in self._schedule:
            yield self._prepare, chunks, (scratch, tokens, sequences, slab, out, self._tiles)
            yield self._scan, pieces * self._parts, (*scan, slab, self._tiles)
