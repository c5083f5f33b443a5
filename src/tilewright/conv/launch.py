"""Turns a GPU backend's plan into a call. Imported late: the torch backend must work without Triton."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.conv.problem import Problem
from tilewright.conv.stages.arguments import Call
from tilewright.runtime.program import link, list_launches


def make_runner(problem: Problem, plan: Any, inputs: int) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
    program = link(list_launches(Call(problem, plan.packing, inputs), plan), problem.device)
    shape, (channels, length), scratch_bytes = problem.out_shape, problem.out_shape[-2:], plan.packing.size
    strides = (length * channels, 1, channels)[-len(shape) :]

    def run(tensors: Sequence[Any]) -> list[torch.Tensor]:
        x = tensors[0]
        outputs = [x.new_empty_strided(shape, strides) for _ in problem.graph.outputs]
        program((*tensors, x.new_empty(scratch_bytes, dtype=torch.uint8), *outputs))
        return outputs

    return run
