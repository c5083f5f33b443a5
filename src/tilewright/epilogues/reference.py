"""What each node means, in PyTorch: the specification, and the epilogue of the `torch` backends."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.epilogues.graph import Graph, Node


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    """`x + sin(alpha x)^2 / alpha`, in a form that has a value and a gradient at `alpha = 0`."""
    return x + alpha * (x * torch.sinc(alpha * x / math.pi)).square()


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "abs": torch.abs,
    "exp": torch.exp,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "snake": snake,
}
"""Every node but "constant". `tilewright.epilogues.device` has the same list."""


def evaluate(graph: Graph, acc: Tensor, operands: Sequence[Tensor | float]) -> list[Tensor]:
    """In the accumulator's dtype, and broadcast to its shape."""

    def tensor(x: Tensor | float) -> Tensor:
        return x.to(acc.dtype) if isinstance(x, Tensor) else acc.new_ones(()) * x

    def apply(node: Node, args: list[Tensor]) -> Tensor:
        return tensor(float(node.number)) if node.op == "constant" else FUNCTIONS[node.op](*args)

    return [output.expand_as(acc) for output in graph.run(apply, [acc, *map(tensor, operands)])]
