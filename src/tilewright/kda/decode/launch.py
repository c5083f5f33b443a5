"""Enqueues the decode kernel. It needs no scratch."""

import torch
import triton.language as tl

from tilewright.kda.decode.kernel import kda_decode
from tilewright.kda.decode.plan import PADDING_ROWS, DecodePlan
from tilewright.kda.problem import Inputs, Outputs, Problem
from tilewright.kda.slabs import cdiv
from tilewright.kda.stages.arguments import Arguments
from tilewright.kda.stages.strided import Strided, strides_of
from tilewright.runtime.launch import Kernel, Launch


class Launches:
    def __init__(self, problem: Problem, plan: DecodePlan) -> None:
        self._arguments = Arguments(problem)
        self._v_strides = strides_of(problem.specs.v)
        self._tiles = tl.constexpr(plan.key_tile), tl.constexpr(plan.value_tile)
        self._kernel = Kernel(kda_decode, num_warps=plan.warps, num_stages=1)
        clearers = cdiv(problem.tokens, PADDING_ROWS) if problem.packed else 0
        parts = cdiv(problem.value_dim, plan.value_tile)
        self._programs = (problem.sequences + clearers) * problem.value_heads * parts

    def __call__(self, inputs: Inputs[torch.Tensor], outputs: Outputs) -> list[Launch]:
        arguments = self._arguments
        tokens, v = arguments.tokens(inputs), Strided(inputs.v, self._v_strides)
        states, sequences = arguments.states(inputs, outputs, None), arguments.sequences(inputs)
        return [(self._kernel, self._programs, (tokens, v, outputs.out, states, sequences, *self._tiles))]
