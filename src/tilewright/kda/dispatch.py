"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.kda.check import check
from tilewright.kda.hopper import plan as hopper
from tilewright.kda.portable import plan as portable
from tilewright.kda.problem import History, Inputs, Options, Outputs, Problem
from tilewright.kda.pytorch import launch as pytorch_launch
from tilewright.kda.pytorch import plan as pytorch
from tilewright.runtime.backends import choose_backend, logger
from tilewright.runtime.device import Device, describe_device
from tilewright.runtime.tensors import RawSpec, TensorSpec, raw_specs

BACKENDS = {"hopper": hopper, "triton": portable, "torch": pytorch}
"""Fastest first. Each module has `decline` and `plan`."""

Plan = hopper.HopperPlan | portable.PortablePlan | pytorch.TorchPlan
Results = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""The output, the final states and the intermediate states."""
Runner = Callable[[Inputs[torch.Tensor], Outputs], None]


@dataclass(frozen=True)
class Route:
    problem: Problem
    backend: str
    plan: Plan
    run: Runner


def run(inputs: Inputs[torch.Tensor], options: Options, backend: str, history_entries: int) -> Results:
    route = find_route(raw_specs(inputs), options, backend)
    out, final_state, states = allocate(route.problem, inputs.q, history_entries)
    history = None if states is None else History(states, _first_entries(route.problem, inputs.cu_seqlens))
    route.run(inputs, Outputs(out, final_state, history))
    return out, final_state, states


def allocate(problem: Problem, q: torch.Tensor, history_entries: int) -> Results:
    final_state = states = None
    if problem.output_final_state:
        final_state = q.new_empty(problem.state_shape, dtype=problem.state_dtype)
    if problem.history_spacing:
        # Zeroed, since a graph's fixed number of entries can exceed the chunks that exist.
        states = q.new_zeros((history_entries, *problem.state_shape[1:]), dtype=problem.specs.k.dtype)
    return q.new_empty(problem.out_shape), final_state, states


@functools.lru_cache(maxsize=1024)
def find_route(specs: tuple[RawSpec | None, ...], options: Options, backend: str) -> Route:
    problem = describe(specs, options)
    device = describe_device(problem.specs.q.device)
    name, plan = choose_plan(problem, device, backend)
    logger.debug("chunk_kda: %s runs output %s with %s", name, list(problem.out_shape), plan)
    return Route(problem, name, plan, _runner(problem, plan, device))


def describe(specs: tuple[RawSpec | None, ...], options: Options) -> Problem:
    named: Any = Inputs._make(spec and TensorSpec(*spec) for spec in specs)
    return check(named, options)


def choose_plan(problem: Problem, device: Device, backend: str) -> tuple[str, Plan]:
    objections = {
        name: functools.partial(module.decline, problem, device) for name, module in BACKENDS.items()
    }
    if backend == "auto" and device.interpreted:
        backend = "torch"  # the interpreter is for tests, and far slower
    name = choose_backend("chunk_kda", backend, objections)
    return name, BACKENDS[name].plan(problem, device)


def _runner(problem: Problem, plan: Plan, device: Device) -> Runner:
    if problem.tokens == 0 or problem.sequences == 0:
        return _pass_through
    if isinstance(plan, pytorch.TorchPlan):
        return functools.partial(pytorch_launch.run, problem, plan)

    # Imported only here, so that the torch backend works where Triton does not exist.
    from tilewright.runtime.launch import enqueue, interpret

    if isinstance(plan, hopper.HopperPlan):
        from tilewright.kda.hopper.launch import HopperLaunches

        launches: Any = HopperLaunches(problem, plan)
    else:
        from tilewright.kda.portable.launch import PortableLaunches

        launches = PortableLaunches(problem, plan)
    submit, where = interpret if device.interpreted else enqueue, problem.specs.q.device
    return lambda inputs, outputs: submit(launches(inputs, outputs), where)


def _pass_through(inputs: Inputs[torch.Tensor], outputs: Outputs) -> None:
    """No sequence has any token."""
    outputs.out.zero_()
    if outputs.final_state is not None:
        outputs.final_state[...] = 0 if inputs.initial_state is None else inputs.initial_state


def _first_entries(problem: Problem, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    if cu_seqlens is None:
        lengths = torch.full((problem.batch,), problem.tokens, device=problem.specs.q.device)
    else:
        lengths = cu_seqlens.diff()
    entries = (lengths + problem.history_spacing - 1) // problem.history_spacing
    return entries.cumsum(0) - entries
