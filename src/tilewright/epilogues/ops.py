"""`tw.ops`: the functions that an epilogue can call. They work on plain tensors too."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.epilogues.graph import Node, Traced
from tilewright.epilogues.reference import FUNCTIONS

__all__ = [
    "abs",
    "clamp",
    "elu",
    "exp",
    "gelu",
    "leaky_relu",
    "maximum",
    "minimum",
    "relu",
    "sigmoid",
    "silu",
    "snake",
    "tanh",
]


def _apply(op: str, *args: Any) -> Any:
    for arg in args:
        if isinstance(arg, Traced):
            return arg.record(op, *args)
    like = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
    if like is None:
        return FUNCTIONS[op](*(torch.tensor(arg, dtype=torch.float64) for arg in args)).item()
    dtype = _result_dtype(args)
    return FUNCTIONS[op](
        *(x if isinstance(x, torch.Tensor) else like.new_full((), x, dtype=dtype) for x in args)
    )


def apply_node(node: Node, args: list[Any]) -> Any:
    """Computes one node of a graph, on whatever these functions take."""
    if node.op == "constant":
        return float(node.number)
    return snake(*args) if node.op == "snake" else _apply(node.op, *args)


def _result_dtype(args: Sequence[Any]) -> torch.dtype:
    """The dtype of the sum of these tensors and numbers, by PyTorch's rules."""
    stand_ins = (x.new_empty((0,) * bool(x.ndim)) if isinstance(x, torch.Tensor) else x for x in args)
    return functools.reduce(operator.add, stand_ins).dtype


def abs(x: Any) -> Any:
    return _apply("abs", x)


def exp(x: Any) -> Any:
    return _apply("exp", x)


def maximum(x: Any, y: Any) -> Any:
    return _apply("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    return _apply("minimum", x, y)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def relu(x: Any) -> Any:
    return maximum(x, 0.0)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return maximum(x, 0.0) + negative_slope * minimum(x, 0.0)


def elu(x: Any, alpha: Any = 1.0) -> Any:
    negative = minimum(x, 0.0)
    return maximum(x, 0.0) + alpha * (tanh(0.5 * negative) * (exp(negative) + 1))  # exp(x) - 1 would cancel


def tanh(x: Any) -> Any:
    return _apply("tanh", x)


def sigmoid(x: Any) -> Any:
    return _apply("sigmoid", x)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """GELU, with the meaning of `torch.nn.functional.gelu`."""
    if approximate == "none":
        return _apply("gelu", x)
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * (x * x)))
    raise ValueError(f'approximate must be "none" or "tanh", got {approximate!r}')


def snake(x: Any, alpha: Any, beta: Any = None, *, logscale: bool = False) -> Any:
    """`x + sin(alpha x)^2 / alpha`, and `x` where alpha is 0.

    With `beta`, the divisor is `beta + 1e-9`. With `logscale`, both are given as their logarithms.
    """
    given = [x, alpha] if beta is None else [x, alpha, beta]
    if any(isinstance(y, Traced) for y in given) or not any(isinstance(y, torch.Tensor) for y in given):
        return _snake(logscale, *given)
    # In 16 bits the intermediate values overflow, so tensors are computed as a kernel would compute them.
    dtype = _result_dtype([*given, 1.0])
    wide = torch.promote_types(dtype, torch.float32)
    return _snake(logscale, *(y.to(wide) if isinstance(y, torch.Tensor) else y for y in given)).to(dtype)


def _snake(logscale: bool, x: Any, alpha: Any, beta: Any = None) -> Any:
    frequency = exp(alpha) if logscale else alpha
    if beta is None:
        return _apply("snake", x, frequency)
    gain = 1 / ((exp(beta) if logscale else beta) + 1e-9)
    return x + _apply("sine_squared", frequency * x) * gain
