"""`@tw.epilogue`, and binding an epilogue's operands."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.epilogues import ops
from tilewright.epilogues.graph import Graph
from tilewright.epilogues.trace import trace


class BoundEpilogue(NamedTuple):
    """What an op takes. All but the tensors is hashable, and can be an argument of a `torch.library` op."""

    graph: str
    """The traced graph, as JSON."""
    several: bool
    """Whether the op returns a tuple."""
    tensors: tuple[Tensor | None, ...]
    """A tensor for each operand, or None where the operand is a number."""
    numbers: tuple[float, ...]
    """The values of the operands that are numbers."""


class Epilogue:
    """A traced function. Calling it still runs the function, on tensors or inside another epilogue."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"an epilogue must be a function, got {type(function).__name__}")
        self._function, self._name = function, getattr(function, "__name__", "epilogue")
        self._graph, self._several = trace(function)
        self._json, self._operands = self._graph.to_json(), self._graph.inputs[1:]
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        functools.update_wrapper(self, function, updated=())

    def bind(self, /, **operands: Tensor | float) -> BoundEpilogue:
        """Gives each operand its value: a number, or a tensor that broadcasts against the op's output."""
        given = {**self._defaults, **operands}
        if len(given) != len(self._operands) or not all(name in given for name in self._operands):
            raise TypeError(f"{self._name} takes the operands {list(self._operands)}, got {list(operands)}")
        tensors: list[Tensor | None] = []
        scalars = []
        for name in self._operands:
            x = given[name]
            if isinstance(x, Tensor):
                tensors.append(x)
            elif isinstance(x, int | float | numbers.Real):
                tensors.append(None)
                scalars.append(float(x))
            else:
                raise TypeError(f"{name} must be a tensor or a number, got {type(x).__name__}")
        return BoundEpilogue(self._json, self._several, tuple(tensors), tuple(scalars))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"{self._name}{self._graph}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Saves the graph, not the function, which the decorator has hidden from `pickle`."""
        parameters = inspect.signature(self._function).parameters.values()
        signature = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        return _restore, (self._name, signature, self._json, self._several)


def _restore(name: str, signature: inspect.Signature, text: str, several: bool) -> Epilogue:
    """Makes an epilogue from its graph. Saved epilogues name this function."""
    graph = Graph.from_json(text)

    def function(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        outputs = graph.run(ops.apply_node, list(bound.arguments.values()))
        return tuple(outputs) if several else outputs[0]

    vars(function)["__signature__"], function.__name__ = signature, name
    return Epilogue(function)


def epilogue(function: Callable[..., Any]) -> Epilogue:
    """Traces `function(acc, *operands)` once, so that an op can fuse it into its kernel.

    The function sees one element of the output, and returns one value or a tuple of them. It can use
    arithmetic and `tw.ops`.

    Raises:
        TypeError: It cannot be traced. The message says why.
    """
    return Epilogue(function)


IDENTITY, _ = trace(lambda acc: acc)
NO_EPILOGUE = BoundEpilogue(IDENTITY.to_json(), False, (), ())


def as_bound(epilogue: Epilogue | BoundEpilogue | None) -> BoundEpilogue:
    if epilogue is None:
        return NO_EPILOGUE
    if isinstance(epilogue, BoundEpilogue):
        return epilogue
    if isinstance(epilogue, Epilogue):
        return epilogue.bind()
    raise TypeError(f"epilogue must be made with @tw.epilogue, got {type(epilogue).__name__}")


def as_gate(activation: Epilogue) -> str:
    """The graph of an epilogue that takes two accumulators and returns one value, as JSON."""
    if not isinstance(activation, Epilogue):
        raise TypeError(f"activation must be made with @tw.epilogue, got {type(activation).__name__}")
    if len(activation._operands) != 1 or activation._several:
        raise TypeError(f"activation must take gate and up, and return one value; got {activation!r}")
    return activation._json
