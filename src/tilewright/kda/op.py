"""KDA as `torch.library` ops, for `torch.compile`, tracing and autograd. Plain eager calls bypass them.

`tilewright::kda` is functional. `tilewright::kda_` also takes the buffers that a caller hands over, and so
has no gradient. `tilewright::kda_backward` returns one for each tensor of `DIFFERENTIABLE` that is there.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.kda import dispatch, sharded
from tilewright.kda.backward import dispatch as backward
from tilewright.kda.backward.problem import Gradients
from tilewright.kda.check import check, check_types
from tilewright.kda.problem import KdaInputs, KdaOptions, KdaProblem
from tilewright.runtime.checks import refuse_negated
from tilewright.runtime.compat import is_transformed
from tilewright.runtime.modes import is_traced, wants_gradient
from tilewright.runtime.plain import NotPlain, is_distributed, refuse_unresolvable
from tilewright.runtime.schema import schema_of
from tilewright.runtime.tensors import traced_spec

_READ_ONLY = KdaInputs._fields.index("snapshot_states")
_FIELDS = schema_of(KdaInputs)[:_READ_ONLY] + schema_of(KdaOptions, integers="int")
_ARGUMENTS = f"{', '.join(_FIELDS)}, str backend, SymInt history_entries"
"""The fields of `KdaInputs` that are only read, those of `KdaOptions`, and the rest of `dispatch.run`'s."""
_BUFFERS = "Tensor(a!)? pool, Tensor(b!)? snapshot_states, Tensor(c!)? out"
_RESULTS = "(Tensor, Tensor, Tensor)"

_NO_BACKWARD = "KDA has no backward pass with {}: leave that out, or run the call under torch.no_grad()"


def call(
    inputs: KdaInputs[Tensor], options: KdaOptions, backend: str, history_entries: int
) -> dispatch.Results:
    """`dispatch.run`, through an op wherever more than eager execution may be watching."""
    try:
        differentiated = wants_gradient(inputs)
        if not (differentiated or is_traced(inputs.q)):
            return dispatch.run(inputs, options, backend, history_entries)
    except NotPlain:
        pass
    except AttributeError:
        check_types(inputs)  # only now, since it would cost every call a tenth of its host time
        raise

    check_types(inputs)
    if is_distributed(inputs.q):
        if options.history_spacing:
            raise NotImplementedError("return_intermediate_states needs plain tensors, and q is a DTensor")
        return sharded.run(lambda local: call(local, options, backend, history_entries), inputs)
    refuse_unresolvable(KdaInputs._fields, inputs)
    pool = None if inputs.state_indices is None else inputs.initial_state
    read = inputs if pool is None else inputs._replace(initial_state=None)
    args = (*read[:_READ_ONLY], *options, backend, history_entries)
    if all(x is None for x in (pool, *inputs[_READ_ONLY:])):
        out, final_state, history = (_Transformed.apply if is_transformed() else kda)(*args)
    elif differentiated:
        # Now, since a buffer cannot remember to refuse later.
        raise NotImplementedError(_NO_BACKWARD.format("state_indices, snapshot_states or out"))
    elif is_transformed():
        raise NotImplementedError("torch.func and vmap do not support state_indices, snapshot_states or out")
    else:
        refuse_negated(initial_state=pool, snapshot_states=inputs.snapshot_states, out=inputs.out)
        out, final_state, history = kda_(
            pool, inputs.snapshot_states, inputs.out, *args, inputs.snapshot_indices
        )
    return (
        out if inputs.out is None else inputs.out,
        final_state if options.output_final_state and pool is None else None,
        history if options.history_spacing else None,
    )


def differentiate(
    inputs: KdaInputs[Tensor],
    options: KdaOptions,
    backend: str,
    d_out: Tensor,
    d_final: Tensor | None,
    state_only: bool = False,
) -> Gradients:
    """`backward.run`, through its op."""
    op = _TransformedBackward.apply if is_transformed() else kda_backward
    found = op(d_out, d_final, state_only, *inputs[:_READ_ONLY], *options, backend, 0)
    return dict(zip(backward.wanted(inputs, state_only), found, strict=True))


def describe(inputs: KdaInputs[Tensor], options: KdaOptions, history_entries: int = 0) -> KdaProblem:
    """Checks a call whose tensors may have no memory behind them."""
    specs: Any = KdaInputs._make(None if x is None else traced_spec(x) for x in inputs)
    return check(specs, options, history_entries)


def _unpack(
    pool: Tensor | None, snapshot_states: Tensor | None, out: Tensor | None, *args: Any
) -> tuple[KdaInputs[Tensor], KdaOptions, str, int]:
    backend, history_entries, snapshot_indices, *_ = *args[len(_FIELDS) :], None
    inputs: KdaInputs[Tensor] = KdaInputs._make((*args[:_READ_ONLY], snapshot_states, snapshot_indices, out))
    if pool is not None:
        inputs = inputs._replace(initial_state=pool)
    return inputs, KdaOptions(*args[_READ_ONLY : len(_FIELDS)]), backend, history_entries


def _returned(inputs: KdaInputs[Tensor], out: Tensor | None, *states: Tensor | None) -> tuple[Tensor, ...]:
    """An op can return neither None nor one of its arguments, so those become empty tensors."""
    return tuple(inputs.q.new_empty(0) if x is None or x is inputs.out else x for x in (out, *states))


def _compute(*args: Any) -> tuple[Tensor, ...]:
    inputs, options, backend, history_entries = _unpack(*args)
    return _returned(inputs, *dispatch.run(inputs, options, backend, history_entries))


def _infer_shapes(*args: Any) -> tuple[Tensor, ...]:
    inputs, options, _, history_entries = _unpack(*args)
    problem = describe(inputs, options, history_entries)
    out = inputs.q.new_empty(problem.out_shape, dtype=problem.out_dtype) if inputs.out is None else None
    final_state = history = None
    if problem.output_final_state:
        final_state = inputs.q.new_empty(problem.state_shape, dtype=problem.state_dtype)
    if problem.history_spacing:
        history = dispatch.new_history(problem, inputs.v)
    return _returned(inputs, out, final_state, history)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_READ_ONLY])
    ctx.rest = inputs[_READ_ONLY:]


def _backward(ctx: Any, d_out: Tensor, d_final: Tensor, d_history: Tensor) -> tuple[Tensor | None, ...]:
    inputs, options, backend, _ = _unpack(None, None, None, *ctx.saved_tensors, *ctx.rest)
    if options.history_spacing:
        raise NotImplementedError(_NO_BACKWARD.format("return_intermediate_states"))
    found = differentiate(inputs, options, backend, d_out, d_final if options.output_final_state else None)
    return *map(found.get, KdaInputs._fields[:_READ_ONLY]), *[None] * len(ctx.rest)


def _compute_gradients(d_out: Tensor, d_final: Tensor | None, state_only: bool, *args: Any) -> list[Tensor]:
    inputs, options, backend, _ = _unpack(None, None, None, *args)
    return list(backward.run(inputs, options, backend, d_out, d_final, state_only).values())


def _infer_gradients(d_out: Tensor, d_final: Tensor | None, state_only: bool, *args: Any) -> list[Tensor]:
    inputs = _unpack(None, None, None, *args)[0]
    return [x.new_empty(x.shape) for x in backward.wanted(inputs, state_only).values()]


def _refuse_vmap(*args: Any) -> NoReturn:
    raise NotImplementedError("vmap over KDA is unsupported: fold that axis into the batch or the heads")


class _Transformed(torch.autograd.Function):
    """`kda` in the form that `torch.func` needs, which the autograd of a `torch.library` op lacks."""

    forward = staticmethod(lambda *args: kda(*args))
    setup_context = staticmethod(_save_inputs)
    backward = staticmethod(_backward)
    vmap = staticmethod(_refuse_vmap)


class _TransformedBackward(torch.autograd.Function):
    """`kda_backward` in that form."""

    forward = staticmethod(lambda *args: tuple(kda_backward(*args)))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    vmap = staticmethod(_refuse_vmap)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("KDA has no second derivatives")


kda: Any = torch.library.custom_op(
    "tilewright::kda",
    lambda *args: _compute(None, None, None, *args),
    mutates_args=(),
    schema=f"({_ARGUMENTS}) -> {_RESULTS}",
)
kda.register_fake(lambda *args: _infer_shapes(None, None, None, *args))
kda.register_autograd(_backward, setup_context=_save_inputs)

kda_backward: Any = torch.library.custom_op(
    "tilewright::kda_backward",
    _compute_gradients,
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_final, bool state_only, {_ARGUMENTS}) -> Tensor[]",
)
kda_backward.register_fake(_infer_gradients)

kda_ = torch.library.custom_op(
    "tilewright::kda_",
    _compute,
    mutates_args=("pool", "snapshot_states", "out"),
    schema=f"({_BUFFERS}, {_ARGUMENTS}, Tensor? snapshot_indices=None) -> {_RESULTS}",
)
kda_.register_fake(_infer_shapes)
