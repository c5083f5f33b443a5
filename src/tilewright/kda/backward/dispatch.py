"""Takes a backward pass through plan and launch. The plan is cached by the tensors' specs."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from tilewright.kda.backward.buffers import make_differentiator
from tilewright.kda.backward.hopper import plan as hopper
from tilewright.kda.backward.portable import plan as kernels
from tilewright.kda.backward.problem import DIFFERENTIABLE, BackwardProblem, Differentiator, Gradients
from tilewright.kda.check import check
from tilewright.kda.dispatch import VECTORS
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.kda.pytorch import gradients as pytorch_gradients
from tilewright.kda.pytorch import plan as pytorch
from tilewright.kda.trial import gradient_error
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.dispatch import Backend, Dispatcher
from tilewright.runtime.tensors import TensorSpec

TORCH = Backend(name="torch", plan=lambda backward, device: pytorch.plan(backward.forward, device))


def _try(backend: Backend, device: torch.device, per_head: bool = False) -> float:
    return gradient_error(run, backend, device, per_head)


BACKWARD = Dispatcher(
    op="KDA's backward pass", backends=[hopper.BACKEND, kernels.BACKEND, TORCH], trial_error=_try
)
PER_HEAD_BACKWARD = replace(
    BACKWARD, op="Gated DeltaNet's backward pass", trial_error=functools.partial(_try, per_head=True)
)


def run(
    inputs: KdaInputs[Tensor],
    options: KdaOptions,
    backend: str | Backend,
    d_out: Tensor,
    d_final: Tensor | None,
    state_only: bool,
) -> Gradients:
    """Contiguous gradients, with the shapes and dtypes of their inputs. `backend` is the forward pass's."""
    # Each kernel would pay again for channels that are not adjacent.
    strided = [name for name in ("q", "k", "v", "g") if getattr(inputs, name).stride(-1) != 1]
    strided += [name for name in VECTORS if getattr(inputs, name) is not None]
    inputs = inputs._replace(**{name: getattr(inputs, name).contiguous() for name in strided})
    d_out = d_out if d_out.stride(-1) == 1 else d_out.contiguous()
    d_final = None if d_final is None else d_final.contiguous()

    differentiate = find_differentiator((*inputs, d_out, d_final), options, backend, state_only)
    found = differentiate(inputs, d_out, d_final)
    if inputs.has_initial_state is not None and inputs.initial_state is not None:
        found["initial_state"].masked_fill_(inputs.has_initial_state.view(-1, 1, 1, 1) == 0, 0)
    return {name: found[name].view(x.shape).to(x.dtype) for name, x in wanted(inputs, state_only).items()}


def wanted(inputs: KdaInputs[Tensor], state_only: bool) -> dict[str, Tensor]:
    """The inputs that get a gradient."""
    names = ["initial_state"] if state_only else DIFFERENTIABLE
    return {name: x for name in names if (x := getattr(inputs, name)) is not None}


def _find_differentiator(
    specs: tuple[TensorSpec, ...], options: KdaOptions, backend: str | Backend, state_only: bool
) -> Differentiator:
    problem = check(KdaInputs._make(specs[:-2]), options._replace(recurrent=False))
    if problem.tokens == 0 or problem.sequences == 0:
        return _pass_through
    backward = BackwardProblem(forward=problem, d_out=specs[-2], d_final=specs[-1], state_only=state_only)
    if backend in ("ampere", "blackwell"):  # which have no backward pass of their own
        backend = "triton"
    selection = (PER_HEAD_BACKWARD if problem.per_head else BACKWARD).dispatch(backward, backend)
    if selection.backend is TORCH:
        return functools.partial(pytorch_gradients.run, problem, selection.plan)
    return make_differentiator(selection)


find_differentiator = SpecCache(_find_differentiator, telling=(0,))


def _pass_through(inputs: KdaInputs[Tensor], d_out: Tensor, d_final: Tensor | None) -> Gradients:
    """The gradients of a call with no tokens, whose final states are its initial ones."""
    found = {name: x.new_zeros(x.shape) for name, x in wanted(inputs, state_only=False).items()}
    return found if d_final is None else found | {"initial_state": d_final.clone()}
