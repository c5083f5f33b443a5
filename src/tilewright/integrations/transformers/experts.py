"""Runs the experts of a transformers model on `tw.moe`. Nothing here imports transformers."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright.epilogues.api import Epilogue
from tilewright.integrations.hosts import replace_forward, stock_class
from tilewright.moe.api import moe

PROJECTIONS = ("gate_up_proj", "down_proj")


class Gating(NamedTuple):
    """`tw.moe`'s arguments of these names."""

    activation: Epilogue
    interleaved: bool


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has given it its flags."""
    return all(hasattr(module, name) for name in ("has_gate", "is_transposed", "_apply_gate"))


def weights_of(experts: Any) -> list[Tensor]:
    """Views as [E, N, K]."""
    weights = [getattr(experts, name) for name in PROJECTIONS]
    return [weight.mT for weight in weights] if experts.is_transposed else weights


def biases_of(experts: Any) -> tuple[Any, Any]:
    return getattr(experts, "gate_up_proj_bias", None), getattr(experts, "down_proj_bias", None)


def find_gating(experts: Any) -> Gating:
    """Traces the module's own `_apply_gate`, so that no model's activation or limits are assumed.

    Raises:
        TypeError: `tw.moe` cannot compute what the module does.
    """
    known = {name + part for name in PROJECTIONS for part in ("", "_bias")}
    if not experts.has_gate or not set(PROJECTIONS) <= set(experts.state_dict(keep_vars=True)) <= known:
        raise TypeError(f"its weights are not {' and '.join(PROJECTIONS)} alone")
    layouts: set[bool] = set()

    def activation(gate: Any, up: Any) -> Any:
        return experts._apply_gate(_GateUp(gate, up, layouts))

    traced = Epilogue(activation)
    if len(layouts) != 1:
        raise TypeError("its activation splits gate and up in two ways")
    return Gating(traced, layouts.pop())


@dataclass
class _GateUp:
    """Stands for the first product's output, and notes whether the code takes it to be interleaved."""

    gate: Any
    up: Any
    layouts: set[bool]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if (chunks, dim) != (2, -1):
            raise TypeError("it does not split the last axis in two")
        self.layouts.add(False)
        return self.gate, self.up

    def __getitem__(self, index: Any) -> Any:
        if index not in [(..., slice(start, None, 2)) for start in (None, 0, 1)]:
            raise TypeError("it does not take every second column")
        self.layouts.add(True)
        return self.up if index[1].start else self.gate

    def __getattr__(self, name: str) -> Any:
        raise TypeError(f"it uses {name} of gate and up together")


def accelerate_experts(model: nn.Module) -> int:
    """Returns the number of layers whose experts now run on Tilewright."""
    return sum(_adopt(module) for module in model.modules() if is_experts(module))


def _adopt(experts: Any) -> bool:
    try:
        if experts.is_transposed:
            raise TypeError("that is faster on its transposed weights; quantise them, or use load_gpt_oss")
        vars(experts)["_tilewright_gating"] = find_gating(experts)
    except TypeError as reason:
        warnings.warn(f"{type(experts).__name__} keeps its stock forward, since {reason}", stacklevel=5)
        return False
    replace_forward(experts, _forward)
    return True


def _forward(experts: Any, *args: Any, **kwargs: Any) -> Any:
    """Saved models name this function."""
    if kwargs or len(args) != 3 or not _has_kernels(experts, args):
        return stock_class(experts).forward(experts, *args, **kwargs)
    x, ids, weights = args
    gate_up, down = weights_of(experts)
    return moe(x, gate_up, down, ids, weights, *biases_of(experts), *experts._tilewright_gating)


def _has_kernels(experts: Any, inputs: tuple[Tensor, ...]) -> bool:
    """Not for gradients or float32, where `tw.moe` loops over experts, nor for weights that are sharded."""
    dtype, weights = inputs[0].dtype, [getattr(experts, name) for name in PROJECTIONS]
    return (
        dtype.itemsize == 2
        and all(type(weight) is nn.Parameter and weight.dtype == dtype for weight in weights)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *experts.parameters())))
    )
