"""The buffers that the backward kernels fill, and the sums that turn them into gradients."""

from dataclasses import replace

import torch
from torch import Tensor

from tilewright.kda.backward.problem import BackwardProblem, Differentiator, Gradients
from tilewright.kda.backward.workspace import HeadWorkspace
from tilewright.kda.problem import Gate, KdaInputs, KdaProblem
from tilewright.runtime.dispatch import Selection
from tilewright.runtime.tensors import TensorSpec, contiguous_spec


def make_differentiator(selection: Selection) -> Differentiator:
    workspace, program = selection.plan.workspace, selection.link()
    backward, copies = with_copies(selection.problem, selection.plan.copies), selection.plan.copies
    problem, specs = backward.forward, filled_specs(backward, workspace)

    def run(inputs: KdaInputs[Tensor], d_out: Tensor, d_final: Tensor | None) -> Gradients:
        if copies:
            inputs = inputs._replace(
                **{x: _copy(getattr(inputs, x), copies[x]) for x in copies if x != "d_out"}
            )
            d_out = _copy(d_out, copies["d_out"]) if "d_out" in copies else d_out
        filled = {name: d_out.new_empty(spec.shape, dtype=spec.dtype) for name, spec in specs.items()}
        if "parameters" in filled and problem.packed:
            filled["parameters"].zero_()  # for the spare chunks
        scratch = d_out.new_empty(workspace.scratch_bytes, dtype=torch.uint8)
        program((*inputs, d_out, d_final, scratch, *filled.values()))
        del scratch
        return filled if backward.state_only else _reduce(problem, filled)

    return run


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def with_copies(backward: BackwardProblem, copies: dict[str, torch.dtype]) -> BackwardProblem:
    """The problem that the kernels see, once the named tensors are contiguous copies in these dtypes."""
    specs = backward.forward.specs._asdict() | {"d_out": backward.d_out}
    specs |= {x: contiguous_spec(specs[x].shape, dtype, backward.device) for x, dtype in copies.items()}
    d_out = specs.pop("d_out")
    return replace(backward, forward=replace(backward.forward, specs=KdaInputs(**specs)), d_out=d_out)


def filled_specs(backward: BackwardProblem, workspace: HeadWorkspace) -> dict[str, TensorSpec]:
    """What the kernels write. Whatever is still to be summed is float32."""
    problem, specs = backward.forward, backward.forward.specs
    buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
    if specs.initial_state is not None:
        buffers["initial_state"] = problem.state_shape, torch.float32
    if not backward.state_only:
        buffers |= {name: (x.shape, x.dtype) for name, x in zip(specs._fields, specs[:5], strict=False) if x}
        if _sums_groups(problem):
            buffers |= dict.fromkeys("qk", ((*problem.out_shape[:3], problem.key_dim), torch.float32))
        if problem.gate != Gate.READY:
            gates = 1 if problem.per_head else problem.key_dim
            buffers["parameters"] = (workspace.chunks, problem.value_heads, 2, gates), torch.float32
    return {name: contiguous_spec(*buffer, specs.q.device) for name, buffer in buffers.items()}


def _sums_groups(problem: KdaProblem) -> bool:
    """Whether the kernels leave q and k a gradient from each value head."""
    return problem.value_heads != problem.heads and not problem.per_head


def _reduce(problem: KdaProblem, filled: Gradients) -> Gradients:
    """Sums in a fixed order, which atomics would not."""
    if _sums_groups(problem):
        filled |= {name: filled[name].unflatten(2, (problem.heads, -1)).sum(3) for name in "qk"}
    if "parameters" in filled:
        rates, biases = filled.pop("parameters").sum(0).unbind(1)
        filled |= {"A_log": rates.sum(1), "dt_bias": biases.clone(memory_format=torch.contiguous_format)}
    for name in ("g", "beta"):
        if filled[name].shape[1] > problem.tokens:
            filled[name][:, problem.tokens :] = 0
    return filled
