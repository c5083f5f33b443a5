"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.kda.check import check
from tilewright.kda.common.workspace import size_class
from tilewright.kda.decode import plan as decode
from tilewright.kda.prefill.ampere_blackwell.plan import AMPERE, BLACKWELL
from tilewright.kda.prefill.hopper import plan as hopper
from tilewright.kda.prefill.portable import plan as portable
from tilewright.kda.problem import KdaInputs, KdaOptions, KdaProblem, Outputs, Runner
from tilewright.kda.pytorch import launch as pytorch_launch
from tilewright.kda.pytorch import plan as pytorch
from tilewright.kda.trial import trial_error
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.checks import INDEX_DTYPES
from tilewright.runtime.compat import increment_version
from tilewright.runtime.dispatch import Backend, Dispatcher, Selection
from tilewright.runtime.overlap import OverlapTest, overlap_test
from tilewright.runtime.tensors import Allocator, TensorSpec, allocator, specs_of


def _if_empty(problem: KdaProblem) -> Backend | None:
    """With no tokens only states move, which the decode kernel does. TMA would need rows."""
    return pytorch.BACKEND if problem.sequences == 0 else decode.BACKEND if problem.tokens == 0 else None


def _try(backend: Backend, device: torch.device, per_head: bool = False) -> float:
    return trial_error(lambda inputs, options: run(inputs, options, backend, 0), device, per_head)


PREFILL = Dispatcher(
    op="chunk_kda",
    backends=[hopper.BACKEND, BLACKWELL, AMPERE, portable.BACKEND, pytorch.BACKEND],
    if_empty=_if_empty,
    trial_error=_try,
)
PER_HEAD_PREFILL = Dispatcher(
    op="chunk_gated_delta_rule",
    backends=[hopper.BACKEND, portable.BACKEND, pytorch.BACKEND],
    if_empty=_if_empty,
    trial_error=functools.partial(_try, per_head=True),
)
DECODE = Dispatcher(op="fused_recurrent_kda", backends=[decode.BACKEND, pytorch.BACKEND], if_empty=_if_empty)
PER_HEAD_DECODE = replace(DECODE, op="fused_recurrent_gated_delta_rule")

VECTORS = ("A_log", "dt_bias", *INDEX_DTYPES)
"""The small inputs, which backends read without strides."""

Results = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""The output, the final states and the intermediate states."""


@dataclass(frozen=True)
class Route:
    problem: KdaProblem
    run: Runner
    new_out: Allocator
    """Takes v."""
    new_final_state: Allocator | None
    """Takes the initial state, or else v."""
    overlaps: OverlapTest | None
    """Finds the inputs that overlap the caller's `out`. It is None unless the backend can write there."""
    strided_vectors: list[str]
    """The members of `VECTORS` that must be made contiguous first."""


def run(
    inputs: KdaInputs[torch.Tensor], options: KdaOptions, backend: str | Backend, history_entries: int
) -> Results:
    """Runs a call. Every line here is on the host's critical path."""
    route = find_route(inputs, options, backend, history_entries)
    v, initial, given = inputs.v, inputs.initial_state, inputs.out
    direct = route.overlaps and (not (shared := route.overlaps(given, inputs)) or _is_v(inputs, shared))
    out: Any = given if direct else route.new_out(v)
    for name in route.strided_vectors:
        inputs = inputs._replace(**{name: getattr(inputs, name).contiguous()})
    final_state = history = first_entries = None
    if route.new_final_state:
        final_state = route.new_final_state(v if initial is None else initial)
    if options.history_spacing:
        history = new_history(route.problem, v)
        first_entries = _first_entries(route.problem, inputs.cu_seqlens)
    route.run(inputs, (out, final_state, history, first_entries))
    return out if given is None or given is out else given.copy_(out), final_state, history


def new_history(problem: KdaProblem, v: torch.Tensor) -> torch.Tensor:
    """Allocates the intermediate states as zeros, since a graph can have more entries than chunks."""
    return v.new_zeros((problem.history_entries, *problem.state_shape[1:]), dtype=problem.specs.k.dtype)


def _find_route(
    specs: tuple[TensorSpec, ...], options: KdaOptions, backend: str | Backend, history_entries: int
) -> Route:
    problem = check(KdaInputs._make(specs), options, history_entries)
    prefill, step = (PER_HEAD_PREFILL, PER_HEAD_DECODE) if problem.per_head else (PREFILL, DECODE)
    selection = (step if problem.recurrent else prefill).dispatch(problem, backend, problem.batch_invariant)
    given = problem.specs
    new_state = allocator(problem.state_shape, problem.state_dtype, given.initial_state)
    return Route(
        problem=problem,
        run=_make_runner(selection),
        new_out=allocator(problem.out_shape, problem.out_dtype, given.v),
        new_final_state=new_state if problem.output_final_state else None,
        overlaps=overlap_test(given.out, given[:-1]) if given.out and given.out.is_plain else None,
        strided_vectors=[name for name in VECTORS if (x := getattr(given, name)) and not x.is_contiguous],
    )


find_route = SpecCache(_find_route, telling=(0,))


def describe(tensors: Iterable[torch.Tensor | None], options: KdaOptions) -> KdaProblem:
    return check(KdaInputs._make(specs_of(tensors)), options)


def _make_runner(selection: Selection) -> Runner:
    problem, plan = selection.problem, selection.plan
    if selection.backend is pytorch.BACKEND:
        return lambda inputs, outputs: pytorch_launch.run(problem, plan, inputs, Outputs._make(outputs))
    program, scratch_bytes = selection.link(), size_class(plan.scratch_bytes)
    handed_over = ["out", "snapshot_states", *["initial_state"] * problem.pooled]
    written = [KdaInputs._fields.index(name) for name in handed_over if getattr(problem.specs, name)]

    def launch(inputs: KdaInputs[torch.Tensor], outputs: tuple[Any, ...]) -> None:
        scratch = outputs[0].new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        program((*inputs, *outputs, scratch))
        if written:  # or autograd would not notice that a tensor which it saved has changed
            increment_version([inputs[index] for index in written])  # type: ignore[misc]

    return launch


def _is_v(inputs: Any, overlapping: list[int]) -> bool:
    """Whether `out` is just v, which every backend reads before it overwrites it.

    If `out` starts where another input does, the result is copied there at the end.
    """
    names = [KdaInputs._fields[n] for n in overlapping]
    for name in names:
        if getattr(inputs, name).data_ptr() != inputs.out.data_ptr():
            raise ValueError(f"out overlaps {name} in part: it must be v itself, or memory of its own")
    return names == ["v"] and inputs.v.dtype == inputs.out.dtype and inputs.v.is_contiguous()


def _first_entries(problem: KdaProblem, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    if cu_seqlens is None:
        lengths = torch.full((problem.batch,), problem.tokens, device=problem.device)
    else:
        lengths = cu_seqlens.diff()
    entries = (lengths + problem.history_spacing - 1) // problem.history_spacing
    return entries.cumsum(0, dtype=torch.int64) - entries
