"""An op with an epilogue as a `torch.library` op, for `torch.compile`, tracing and autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.compat import is_transformed
from tilewright.runtime.modes import is_traced, wants_gradient
from tilewright.runtime.plain import NotPlain, refuse_unresolvable
from tilewright.runtime.schema import schema_of

Function = Callable[[Sequence[Any], Any], list[Tensor]]
"""A function of a call's tensors, any of which but the first can be None, and of its options."""
Shortcut = Callable[[Sequence[Any], Any, list[Tensor], list[Any]], list[Any] | None]
"""A quick way to some calls' gradients, which returns None for other calls.

It also takes the outputs' gradients, and whether each tensor wants one. It returns one for each tensor.
"""


def define_op(
    name: str,
    names: Sequence[str],
    options_type: Any,
    run: Callable[[Sequence[Any], Any, str], list[Tensor]],
    allocate: Function,
    reference: Function,
    shortcut: Shortcut | None = None,
) -> Callable[[Sequence[Any], Any, str], list[Tensor]]:
    """Returns `run`, made traceable and differentiable. Eager calls bypass the dispatcher.

    `names` are those of the tensors before the epilogue's operands. The options are a named tuple, one of
    whose fields is the epilogue's `numbers`.
    """

    def unpack(given: Sequence[Tensor], present: list[bool], *args: Any) -> tuple[list[Any], Any, str]:
        remaining, options = iter(given), options_type(*args[:-1])
        tensors = [next(remaining) if here else None for here in present]
        return tensors, options._replace(numbers=tuple(options.numbers or ())), args[-1]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[0])
        ctx.rest = inputs[1:]

    def differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        """Without a shortcut, it runs the reference again, and differentiates that."""
        wanted, twice = ctx.needs_input_grad[0], torch.is_grad_enabled()
        tensors, options, _ = unpack(ctx.saved_tensors, *ctx.rest)
        if shortcut and (quick := shortcut(tensors, options, gradients, unpack(wanted, *ctx.rest)[0])):
            return [y for x, y in zip(tensors, quick, strict=True) if x is not None], *[None] * len(ctx.rest)
        with torch.enable_grad():
            # Aliases, since one tensor can fill several places.
            given = [x.view_as(x) if twice else x.detach() for x in ctx.saved_tensors]
            varied = [x.requires_grad_() for x, want in zip(given, wanted, strict=True) if want]
            outputs = reference(*unpack(given, *ctx.rest)[:2])
            live = [(y, gradient) for y, gradient in zip(outputs, gradients, strict=True) if y.requires_grad]
            results, seeds = [y for y, _ in live], [gradient for _, gradient in live]
            found = torch.autograd.grad(results, varied, seeds, create_graph=twice, materialize_grads=True)
        remaining = iter(found)
        return [next(remaining) if want else None for want in wanted], *[None] * len(ctx.rest)

    fields = ", ".join(schema_of(options_type))
    schema = f"(Tensor[] given, bool[] present, {fields}, str backend) -> Tensor[]"
    op = torch.library.custom_op(
        f"tilewright::{name}", lambda *args: run(*unpack(*args)), mutates_args=(), schema=schema
    )
    op.register_fake(lambda *args: allocate(*unpack(*args)[:2]))
    op.register_autograd(differentiate, setup_context=remember)

    def call(tensors: Sequence[Any], options: Any, backend: str) -> list[Tensor]:
        if not (wants_gradient(tensors) or is_traced(tensors[0])):
            try:
                return run(tensors, options, backend)
            except NotPlain:
                pass
        refuse_unresolvable((*names, *["an epilogue's operand"] * (len(tensors) - len(names))), tensors)
        # torch.func cannot see through an op, and the gradient is the reference's anyway.
        if is_transformed():
            allocate(tensors, options)  # checks the shapes
            return reference(tensors, options)
        given, present = [x for x in tensors if x is not None], [x is not None for x in tensors]
        fields = [None if isinstance(x, tuple) and not x else x for x in options]
        return op(given, present, *fields, backend)

    return call
