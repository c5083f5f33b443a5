"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.norms import plan, reference
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.dispatch import TORCH, Dispatcher
from tilewright.runtime.gradients import differentiate
from tilewright.runtime.tensors import Allocator, allocator, contiguous_spec

NORM = Dispatcher(
    op="rms_norm_gated", backends=[plan.BACKEND, TORCH], if_empty=lambda p: TORCH if 0 in p.x.shape else None
)


class NormRoute(NamedTuple):
    program: Any
    """It is None where PyTorch does the work."""
    plan: Any
    untidy: list[int]
    """The positions of the tensors that must be made contiguous first."""
    new_output: Allocator
    writes_in_place: bool
    """Whether the program can take the tensors as they are, and x as its output."""


def forward(
    x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, swish: bool, eps: float, backend: str
) -> Tensor:
    given = (x, g, weight, bias)
    route = _find_route(given, swish, eps, backend)
    if route.program is None:
        return reference.rms_norm_gated(*given, swish, eps)
    y = route.new_output(x)
    route.program((*(_tidied(given, route) if route.untidy else given), y))
    return y


def normalize_in_place(
    x: Tensor, g: Tensor, weight: Tensor | None, bias: Tensor | None, swish: bool, eps: float, backend: str
) -> None:
    """Overwrites x, for a host that owns the buffer. A program loads its whole tile before it stores any."""
    given = (x, g, weight, bias)
    route = _find_route(given, swish, eps, backend)
    if route.writes_in_place:
        route.program((*given, x))
    else:
        x.copy_(forward(*given, swish, eps, backend))


def backward(
    dy: Tensor,
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    swish: bool,
    eps: float,
    backend: str,
) -> list[Tensor]:
    """Returns the gradients of x and g, and of whichever parameters are there."""
    route = _find_route(given := (x, g, weight, bias, dy), swish, eps, backend)
    if route.program is None:
        with torch.no_grad():
            return backward_in_pytorch(dy, given[:-1], swish, eps)
    dx, dg, parameters = x.new_empty(x.shape), g.new_empty(g.shape), (weight, bias)
    shape = route.plan.programs, x.shape[-1]
    sums: Any = [None if p is None else x.new_empty(shape, dtype=torch.float32) for p in parameters]
    route.program((*_tidied(given, route), dx, dg, *sums))
    return [dx, dg, *(s.sum(0).to(p.dtype) for s, p in zip(sums, parameters, strict=True) if p is not None)]


def backward_in_pytorch(dy: Tensor, inputs: Sequence[Any], swish: bool, eps: float) -> list[Tensor]:
    return differentiate(lambda x, g, w, b: [reference.rms_norm_gated(x, g, w, b, swish, eps)], inputs, [dy])


def _tidied(tensors: Sequence[Any], route: NormRoute) -> list[Any]:
    return [x.contiguous() if n in route.untidy else x for n, x in enumerate(tensors)]


def _make_route(specs: Sequence[Any], swish: bool, eps: float, backend: str) -> NormRoute:
    plan.check(*specs[:4])
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    given: dict[str, Any] = dict(zip((*plan.NAMES, "dy"), (*specs, None), strict=False))
    shape, untidy = plan.NormProblem(**given, swish=swish, eps=eps).stack_shape, []
    for n, (name, x) in enumerate(given.items()):
        if x and not (x.is_contiguous or (name not in ("weight", "bias") and plan.as_stack(x, shape))):
            given[name] = contiguous_spec(x.shape, x.dtype, x.device)
            untidy.append(n)
    selection = NORM.dispatch(plan.NormProblem(**given, swish=swish, eps=eps), backend)
    program, x = None if selection.backend is TORCH else selection.link(), specs[0]
    return NormRoute(
        program=program,
        plan=selection.plan,
        untidy=untidy,
        new_output=allocator(x.shape, x.dtype, x),
        writes_in_place=program is not None and x.is_plain and not untidy,
    )


_find_route = SpecCache(_make_route, telling=(0,))
