"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.moe import reference
from tilewright.moe.check import check
from tilewright.moe.hopper import plan as hopper
from tilewright.moe.portable import plan as portable
from tilewright.moe.problem import MoeOptions
from tilewright.moe.trial import trial_error
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.dispatch import TORCH, Backend, Dispatcher, Selection

MOE = Dispatcher(
    op="moe",
    backends=[hopper.BACKEND, portable.BACKEND, TORCH],
    if_empty=lambda problem: TORCH if problem.is_empty else None,
    trial_error=lambda backend, device: trial_error(lambda x, options: run(x, options, backend), device),
)

Runner = Callable[[Sequence[Any]], list[Tensor]]


def run(tensors: Sequence[Any], options: MoeOptions, backend: str | Backend) -> list[Tensor]:
    return find_runner(tensors, options, backend)(tensors)


def _find_runner(specs: Sequence[Any], options: MoeOptions, backend: str | Backend) -> Runner:
    selection = MOE.dispatch(problem := check(specs, options), backend)
    if problem.pairs == 0:  # without the reference's look at the routing, so that a graph can capture it
        return lambda tensors: [
            tensors[0].new_zeros(problem.tokens, problem.down.width, dtype=problem.out_dtype)
        ]
    if selection.backend is TORCH:
        return functools.partial(reference.moe, options=options)
    return make_runner(selection)


find_runner = SpecCache(_find_runner, telling=(0, 2))


def make_runner(selection: Selection) -> Runner:
    problem, program, scratch_bytes = selection.problem, selection.link(), selection.plan.layout.end
    shape, dtype = (problem.tokens, problem.down.width), problem.out_dtype

    def launch(tensors: Sequence[Any]) -> list[Tensor]:
        out = tensors[0].new_empty(*shape, dtype=dtype)
        program((*tensors, out.new_empty(scratch_bytes, dtype=torch.uint8), out))
        return [out]

    return launch
