"""KDA as a `torch.library` op, for `torch.compile`, tracing and autograd. Plain eager calls bypass it."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.kda import dispatch
from tilewright.kda.check import check
from tilewright.kda.problem import Inputs, Options
from tilewright.runtime.tensors import traced_spec

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? initial_state, Tensor? cu_seqlens, "
    "float? scale, bool output_final_state, bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, "
    "float? lower_bound, bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, bool state_v_first, "
    "int history_spacing, str backend, SymInt history_entries"
)
"""The fields of `Inputs`, those of `Options`, and the rest of `dispatch.run`'s arguments."""


def call(inputs: Inputs[Tensor], options: Options, backend: str, history_entries: int) -> dispatch.Results:
    """`dispatch.run`, through the op wherever something other than eager execution may be watching."""
    if not torch.compiler.is_compiling() and _is_plain(inputs):
        return dispatch.run(inputs, options, backend, history_entries)
    out, final_state, history = kda(*inputs, *options, backend, history_entries)
    return (
        out,
        final_state if options.output_final_state else None,
        history if options.history_spacing else None,
    )


def _is_plain(inputs: Inputs[Tensor]) -> bool:
    if type(inputs.q) is not Tensor or inputs.q.is_meta or torch._C._len_torch_dispatch_stack():
        return False
    return not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs))


def _unpack(args: tuple[Any, ...]) -> tuple[Inputs[Tensor], Options, str, int]:
    count = len(Inputs._fields)
    return Inputs(*args[:count]), Options(*args[count:-2]), args[-2], args[-1]


def _filled(results: dispatch.Results) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(results[0].new_empty(0) if x is None else x for x in results)


@torch.library.custom_op(
    "tilewright::kda", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def kda(*args: Any) -> tuple[Tensor, ...]:
    return _filled(dispatch.run(*_unpack(args)))


@kda.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    inputs, options, _, history_entries = _unpack(args)
    specs: Any = Inputs._make(None if x is None else traced_spec(x) for x in inputs)
    return _filled(dispatch.allocate(check(specs, options), inputs.q, history_entries))


def _refuse_gradient(context: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("Tilewright's KDA has no backward pass yet: run it under torch.no_grad()")


kda.register_autograd(_refuse_gradient)
