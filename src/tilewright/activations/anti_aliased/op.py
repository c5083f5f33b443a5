"""Takes a call through check, plan and launch, and makes that a `torch.library` op."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.activations.anti_aliased import reference
from tilewright.activations.anti_aliased.ampere import plan as ampere
from tilewright.activations.anti_aliased.portable import plan as portable
from tilewright.activations.anti_aliased.problem import (
    AntiAliasedInputs,
    AntiAliasedOptions,
    AntiAliasedProblem,
    check,
)
from tilewright.activations.anti_aliased.trial import trial_error
from tilewright.epilogues.op import define_op
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.dispatch import TORCH, Backend, Dispatcher

ANTI_ALIASED = Dispatcher(
    op="anti_aliased_snake",
    backends=[ampere.BACKEND, portable.BACKEND, TORCH],
    if_empty=lambda problem: TORCH if 0 in problem.inputs.x.shape else None,
    trial_error=lambda backend, device: trial_error(lambda x, options: _run(x, options, backend), device),
)


def anti_aliased_snake(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    alpha: Tensor,
    beta: Tensor | None = None,
    *,
    logscale: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`AntiAliasedInputs` has the shapes. The result is channels-last, and any other x costs a copy."""
    return _call((x, up, down, alpha, beta), AntiAliasedOptions(logscale), backend)[0]


def _run(tensors: Sequence[Any], options: AntiAliasedOptions, backend: str | Backend) -> list[Tensor]:
    program = _find_program(tensors, options.logscale, backend)
    if program is None:
        return reference.anti_aliased(tensors, options)
    x, *others = tensors
    y = reference.allocate(x)
    if not (x.mT.is_contiguous() and all(z is None or z.is_contiguous() for z in others)):
        return _run([y.copy_(x), *(z if z is None else z.contiguous() for z in others)], options, backend)
    program((*tensors, y))
    return [y]


def _link(specs: Sequence[Any], logscale: bool, backend: str | Backend) -> Any:
    inputs: AntiAliasedInputs[Any] = AntiAliasedInputs._make(specs)
    check(inputs)
    selection = ANTI_ALIASED.dispatch(AntiAliasedProblem(inputs, logscale), backend)
    return None if selection.backend is TORCH else selection.link()


def _allocate(tensors: Sequence[Any], options: AntiAliasedOptions) -> list[Tensor]:
    check(AntiAliasedInputs._make(tensors))
    return [reference.allocate(tensors[0])]


_find_program = SpecCache(_link, telling=(0,))
_call = define_op(
    "anti_aliased_snake",
    AntiAliasedInputs._fields,
    AntiAliasedOptions,
    _run,
    _allocate,
    reference.anti_aliased,
)
