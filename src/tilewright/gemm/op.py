"""`linear` as a `torch.library` op, for `torch.compile`, tracing and autograd. Eager calls bypass it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.gemm import dispatch, reference
from tilewright.gemm.check import check_shapes, out_dtype, parse_graph
from tilewright.gemm.problem import FIXED, Inputs, Options
from tilewright.runtime.modes import is_traced, wants_gradient

_SCHEMA = (
    "(Tensor[] given, bool[] present, str x_format, str weight_format, str graph, float[]? numbers, "
    "ScalarType? out_dtype, str backend) -> Tensor[]"
)
"""The call's tensors, and which of its places they fill; the fields of `Options`; the backend."""


def call(tensors: Sequence[Any], options: Options, backend: str) -> list[Tensor]:
    if not (wants_gradient(tensors) or is_traced(tensors[0])):
        return dispatch.run(tensors, options, backend)
    given, present = [x for x in tensors if x is not None], [x is not None for x in tensors]
    numbers = options.numbers or None  # autograd takes an empty list for one of tensors
    return linear(given, present, *options[:3], numbers, options.out_dtype, backend)


def _unpack(given: Sequence[Tensor], present: list[bool], *args: Any) -> tuple[list[Any], Options, str]:
    remaining, options = iter(given), Options(*args[:-1])
    tensors = [next(remaining) if here else None for here in present]
    return tensors, options._replace(numbers=tuple(options.numbers or ())), args[-1]


def _infer_shapes(*args: Any) -> list[Tensor]:
    tensors, options, _ = _unpack(*args)
    shape, x = check_shapes(Inputs._make(tensors[:FIXED]), options), tensors[0]
    return [x.new_empty(shape, dtype=out_dtype(x.dtype, options)) for _ in parse_graph(options.graph).outputs]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.rest = inputs[1:]


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    """Runs the reference again, and differentiates that."""
    given, wanted = ctx.saved_tensors, ctx.needs_input_grad[0]

    def outputs(*varied: Tensor) -> list[Tensor]:
        remaining = iter(varied)
        tensors = [next(remaining) if want else x for x, want in zip(given, wanted, strict=True)]
        return reference.linear(*_unpack(tensors, *ctx.rest)[:2])

    pull_back = torch.func.vjp(outputs, *(x for x, want in zip(given, wanted, strict=True) if want))[1]
    found = iter(pull_back(list(gradients)))
    return [next(found) if want else None for want in wanted], *[None] * len(ctx.rest)


linear = torch.library.custom_op(
    "tilewright::linear", lambda *args: dispatch.run(*_unpack(*args)), mutates_args=(), schema=_SCHEMA
)
linear.register_fake(_infer_shapes)
linear.register_autograd(_differentiate, setup_context=_remember)
