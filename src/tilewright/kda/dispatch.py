"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from tilewright.kda.check import check
from tilewright.kda.decode import plan as decode
from tilewright.kda.hopper import plan as hopper
from tilewright.kda.portable import plan as portable
from tilewright.kda.problem import Inputs, Options, Outputs, Problem, Runner
from tilewright.kda.pytorch import launch as pytorch_launch
from tilewright.kda.pytorch import plan as pytorch
from tilewright.runtime.backends import announce, choose_backend, logger
from tilewright.runtime.device import Device, describe_device
from tilewright.runtime.tensors import RawSpec, TensorSpec, raw_specs

PREFILL_BACKENDS: dict[str, ModuleType] = {"hopper": hopper, "triton": portable, "torch": pytorch}
"""Fastest first. Each module has `decline` and `plan`."""
DECODE_BACKENDS: dict[str, ModuleType] = {"triton": decode, "torch": pytorch}

VECTORS = ("A_log", "dt_bias", "cu_seqlens", "state_indices", "has_initial_state", "snapshot_offsets")
"""The small inputs, which backends read without strides."""

Plan = hopper.HopperPlan | portable.PortablePlan | decode.DecodePlan | pytorch.TorchPlan
Results = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""The output, the final states and the intermediate states."""


@dataclass(frozen=True)
class Route:
    problem: Problem
    run: Runner
    writes_out: bool
    """Whether the backend can write the caller's `out` where it is."""
    strided_vectors: list[str]
    """Those of `VECTORS` that must be made contiguous first."""


def run(inputs: Inputs[torch.Tensor], options: Options, backend: str, history_entries: int) -> Results:
    route = find_route(raw_specs(inputs), options, backend, history_entries)
    problem, q, given = route.problem, inputs.q, inputs.out
    for name in route.strided_vectors:
        inputs = inputs._replace(**{name: getattr(inputs, name).contiguous()})
    if given is not None and route.writes_out and _is_apart(given, inputs):
        out = given
    else:
        out = q.new_empty(*problem.out_shape, dtype=problem.out_dtype)
    final_state, history = allocate_states(problem, q)
    first_entries = None if history is None else _first_entries(problem, inputs.cu_seqlens)
    route.run(inputs, Outputs(out, final_state, history, first_entries))
    return out if given is None or given is out else given.copy_(out), final_state, history


def allocate_states(problem: Problem, q: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    final_state = states = None
    if problem.output_final_state:
        final_state = q.new_empty(*problem.state_shape, dtype=problem.state_dtype)
    if problem.history_spacing:
        # Zeroed, since a graph's fixed number of entries can exceed the chunks that exist.
        states = q.new_zeros((problem.history_entries, *problem.state_shape[1:]), dtype=problem.specs.k.dtype)
    return final_state, states


@functools.lru_cache(maxsize=1024)
def find_route(
    specs: tuple[RawSpec | None, ...], options: Options, backend: str, history_entries: int
) -> Route:
    problem = describe(specs, options, history_entries)
    device = describe_device(problem.specs.q.device)
    name, plan = choose_plan(problem, device, backend)
    announce(f"{problem.name} runs on the {name!r} backend")
    logger.debug("%s: output %s is planned as %s", problem.name, problem.out_shape, plan)
    writes_out = problem.specs.out is not None and problem.specs.out.is_plain
    strided = [name for name in VECTORS if (spec := getattr(problem.specs, name)) and not spec.is_contiguous]
    return Route(problem, _runner(problem, plan), writes_out, strided)


def describe(specs: tuple[RawSpec | None, ...], options: Options, history_entries: int = 0) -> Problem:
    named: Any = Inputs._make(spec and TensorSpec(*spec) for spec in specs)
    return check(named, options, history_entries)


def choose_plan(problem: Problem, device: Device, backend: str) -> tuple[str, Plan]:
    backends = DECODE_BACKENDS if problem.recurrent else PREFILL_BACKENDS
    if backend == "auto" and device.interpreted:
        backend = "torch"  # the interpreter is for tests, and far slower
    objections = {
        name: functools.partial(module.decline, problem, device) for name, module in backends.items()
    }
    name = choose_backend(problem.name, backend, objections)
    if problem.tokens == 0 and name != "torch":  # only states move, and TMA needs rows
        return name, decode.plan(problem, device)
    return name, backends[name].plan(problem, device)


def _runner(problem: Problem, plan: Plan) -> Runner:
    if problem.sequences == 0:
        return _clear_output
    if isinstance(plan, pytorch.TorchPlan):
        return functools.partial(pytorch_launch.run, problem, plan)
    from tilewright.kda.launch import make_runner

    return make_runner(problem, plan)


def _clear_output(inputs: Inputs[torch.Tensor], outputs: Outputs[torch.Tensor]) -> None:
    outputs.out.zero_()


def _is_apart(out: torch.Tensor, inputs: Inputs[torch.Tensor]) -> bool:
    """Every backend reads a value before it overwrites it, so `out` may be v. Not so q, k or g."""
    return out.data_ptr() not in (inputs.q.data_ptr(), inputs.k.data_ptr(), inputs.g.data_ptr())


def _first_entries(problem: Problem, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    if cu_seqlens is None:
        lengths = torch.full((problem.batch,), problem.tokens, device=problem.specs.q.device)
    else:
        lengths = cu_seqlens.diff()
    entries = (lengths + problem.history_spacing - 1) // problem.history_spacing
    return entries.cumsum(0, dtype=torch.int64) - entries
