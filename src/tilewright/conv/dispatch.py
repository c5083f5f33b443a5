"""Takes a call through check, plan and launch. All but the launch is cached by the call's specs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.conv import reference
from tilewright.conv.check import check
from tilewright.conv.hopper import plan as hopper
from tilewright.conv.portable import plan as portable
from tilewright.conv.portable import short
from tilewright.conv.problem import ConvOptions, ConvProblem
from tilewright.conv.trial import trial_error
from tilewright.runtime.cache import SpecCache
from tilewright.runtime.device import describe_device
from tilewright.runtime.dispatch import TORCH, Backend, Dispatcher, Selection
from tilewright.runtime.tensors import specs_of

CONVOLUTION = Dispatcher(
    op="convolution",
    backends=[short.BACKEND, hopper.BACKEND, portable.BACKEND, TORCH],
    if_empty=lambda problem: TORCH if 0 in (*problem.x.spec.shape, problem.out_channels) else None,
    trial_error=lambda backend, device: trial_error(functools.partial(_run_in_tf32, backend), device),
)

Runner = Callable[[Sequence[Any]], list[Tensor]]


def run(tensors: Sequence[Any], options: ConvOptions, backend: str) -> list[Tensor]:
    tf32 = tensors[0].dtype == torch.float32 and _allows_tf32()
    return find_runner(tensors, options, tf32, backend)(tensors)


def _run_in_tf32(backend: Backend, tensors: Sequence[Any], options: ConvOptions) -> list[Tensor]:
    return find_runner(tensors, options, tensors[0].dtype == torch.float32, backend)(tensors)


def _allows_tf32() -> bool:
    """`torch.backends.cudnn.allow_tf32` sets this too, and would raise if it were read after this was set."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _find_runner(specs: Sequence[Any], options: ConvOptions, tf32: bool, backend: str | Backend) -> Runner:
    problem = check(specs, options, tf32)
    selection = CONVOLUTION.dispatch(problem, backend)
    if selection.backend is TORCH:
        return functools.partial(reference.convolve, options=options)
    if backend == "auto":
        _compile_for_other_lengths(selection)
    program, shape, scratch_bytes = selection.link(), problem.out_shape, selection.plan.packing.size

    def launch(tensors: Sequence[Any]) -> list[Tensor]:
        x = tensors[0]
        outputs = [reference.new_output(x, shape) for _ in problem.graph.outputs]
        program((*tensors, x.new_empty(scratch_bytes, dtype=torch.uint8), *outputs))
        return outputs

    return launch


def _compile_for_other_lengths(selection: Selection) -> None:
    """So that a server's first long input, or its first short one, does not wait for a compiler."""
    problem, device = selection.problem, describe_device(selection.problem.device)
    is_tuned = hopper.decline(problem, device) is None and device.is_among(hopper.BACKEND.proven)
    for_long = hopper.BACKEND if is_tuned else portable.BACKEND
    CONVOLUTION.select(
        problem, device, for_long if selection.backend is short.BACKEND else short.BACKEND
    ).link()


find_runner = SpecCache(_find_runner, telling=(0, 1))


def describe(x: Tensor, weight: Tensor) -> ConvProblem:
    """Describes a bare convolution, for tools that look at its plan."""
    return check(specs_of((x, weight, None, None)), ConvOptions(), tf32=False)
