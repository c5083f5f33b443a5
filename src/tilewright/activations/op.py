"""Snake and its backward pass as `torch.library` ops, and the choice of their backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.activations import plan, reference
from tilewright.runtime.backends import choose_among
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.device import describe_device
from tilewright.runtime.modes import is_traced, wants_gradient


def call(x: Tensor, alpha: Tensor, beta: Tensor | None, logscale: bool, backend: str) -> Tensor:
    """Eager calls that need no gradient bypass the dispatcher."""
    bypass = not (wants_gradient((x, alpha, beta)) or is_traced(x))
    return (_forward if bypass else snake)(x, alpha, beta, logscale, backend)


def _choose(specs: Sequence[Any], backend: str) -> bool:
    shape = plan.check(*specs)
    name = choose_among("snake", backend, {"triton": plan}, specs, describe_device(specs[0].device))
    return name == "triton" and 0 not in shape


_uses_kernels = SpecCache(_choose, telling=(0,))


def _allocate(x: Tensor, alpha: Tensor, beta: Tensor | None, *_: Any) -> Tensor:
    shape = plan.check(x, alpha, beta)
    return torch.empty_like(x) if shape == x.shape else x.new_empty(shape)


def _present(alpha: Tensor, beta: Tensor | None) -> list[Tensor]:
    return [alpha] if beta is None else [alpha, beta]


def _forward(x: Tensor, alpha: Tensor, beta: Tensor | None, logscale: bool, backend: str) -> Tensor:
    if not _uses_kernels((x, alpha, beta), backend):
        return _allocate(x, alpha, beta).copy_(reference.snake(x, alpha, beta, logscale))
    from tilewright.activations import launch

    return launch.forward(x, _present(alpha, beta), logscale)


def _backward(
    dy: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None, logscale: bool, backend: str
) -> list[Tensor]:
    if not _uses_kernels((x, alpha, beta), backend):
        gradients = reference.gradients(dy, x, alpha, beta, logscale)
        return [
            out.copy_(g) for out, g in zip(_allocate_gradients(dy, x, alpha, beta), gradients, strict=True)
        ]
    from tilewright.activations import launch

    return launch.backward(dy, x, _present(alpha, beta), logscale)


def _allocate_gradients(dy: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None, *_: Any) -> list[Tensor]:
    return [torch.empty_like(x), *(p.new_empty(p.shape) for p in _present(alpha, beta))]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.logscale, ctx.backend = inputs[3:]


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, alpha, beta = ctx.saved_tensors
    if torch.is_grad_enabled():  # the gradients will be differentiated in turn
        gradients = reference.gradients(dy, x, alpha, beta, ctx.logscale)
    else:
        gradients = snake_backward(dy, x, alpha, beta, ctx.logscale, ctx.backend)
    return *gradients, *[None] * (5 - len(gradients))


snake = torch.library.custom_op("tilewright::snake", _forward, mutates_args=())
snake.register_fake(_allocate)
snake.register_autograd(_differentiate, setup_context=_remember)
snake_backward = torch.library.custom_op("tilewright::snake_backward", _backward, mutates_args=())
snake_backward.register_fake(_allocate_gradients)
