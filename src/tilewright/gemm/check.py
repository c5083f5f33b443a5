"""Checks the tensors of a `linear` call against each other, and describes the call. Reads no contents."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tilewright.epilogues.operands import BIASED, broadcast, parse_graph
from tilewright.epilogues.trace import chain, trace
from tilewright.gemm.problem import FIXED, PLAIN, LinearInputs, LinearOptions, LinearProblem, MatmulOperand
from tilewright.quant.formats import FORMATS
from tilewright.runtime.tensors import TensorSpec, View, check_devices, check_dtype, contiguous_spec

X, X_SCALES, WEIGHT, WEIGHT_SCALES, BIAS = range(FIXED)
SCALED, _ = trace(lambda acc, scale: acc * scale)


def check(specs: Sequence[Any], options: LinearOptions) -> LinearProblem:
    inputs: LinearInputs[TensorSpec] = LinearInputs._make(specs[:FIXED])
    graph, out_shape = parse_graph(options.graph), check_shapes(inputs, options)
    _check_dtypes(inputs, options)
    check_devices((*LinearInputs._fields, *graph.inputs[1:]), specs)

    numbers = iter(options.numbers)
    operands = [
        next(numbers) if spec is None else _epilogue_operand(name, position, spec, out_shape)
        for position, (name, spec) in enumerate(zip(graph.inputs[1:], specs[FIXED:], strict=True), FIXED)
    ]
    if inputs.bias is not None:
        graph = chain(BIASED, graph)
        operands = [_epilogue_operand("bias", BIAS, inputs.bias, out_shape), *operands]
    weight = _operand(options.weight_format, WEIGHT, specs)
    if weight.scales and FORMATS[weight.format].group is None:
        column = weight.scales.spec
        row = column._replace(shape=column.shape[:1], strides=column.strides[:1])
        graph = chain(SCALED, graph)
        operands = [_epilogue_operand("scales", WEIGHT_SCALES, row, out_shape), *operands]
        weight = weight._replace(scales=None)
    return LinearProblem(
        x=_operand(options.x_format, X, specs),
        weight=weight,
        m=math.prod(out_shape[:-1]),
        n=out_shape[-1],
        k=size_k(inputs.x, options.x_format),
        graph=graph,
        operands=tuple(operands),
        out_shape=out_shape,
        out_dtype=out_dtype(inputs.x.dtype, options),
        inputs=len(specs),
    )


def check_shapes(inputs: LinearInputs[Any], options: LinearOptions) -> tuple[int, ...]:
    """The output's shape. Takes tensors or specs."""
    if options.x_format not in (PLAIN, "mxfp4"):
        raise ValueError(f"x must be a plain tensor or MXFP4, got {options.x_format}")
    if len(inputs.x.shape) == 0:
        raise ValueError("x must have shape [..., K], got []")
    k, weight = size_k(inputs.x, options.x_format), list(inputs.weight.shape)
    if weight:
        weight[-1] = size_k(inputs.weight, options.weight_format)
    if len(weight) != 2 or weight[1] != k:
        raise ValueError(f"weight must have shape [N, K] with x's K = {k}, got {weight}")
    return *inputs.x.shape[:-1], inputs.weight.shape[0]


def out_dtype(x_dtype: torch.dtype, options: LinearOptions) -> torch.dtype:
    return options.out_dtype or (x_dtype if options.x_format == PLAIN else torch.bfloat16)


def size_k(codes: Any, format: str) -> int:
    return codes.shape[-1] * (1 if format == PLAIN else FORMATS[format].per_code)


def _check_dtypes(inputs: LinearInputs[TensorSpec], options: LinearOptions) -> None:
    x_dtype = inputs.x.dtype if options.x_format == PLAIN else torch.bfloat16
    check_dtype("x", x_dtype)
    check_dtype("out_dtype", options.out_dtype or x_dtype)
    if options.weight_format == PLAIN and inputs.weight.dtype != x_dtype:
        raise TypeError(f"weight must have x's dtype, {x_dtype}, or be quantised; got {inputs.weight.dtype}")


def _operand(format: str, position: int, specs: Sequence[Any]) -> MatmulOperand:
    codes, scales = (specs[n] and _flatten(n, specs[n]) for n in (position, position + 1))
    return MatmulOperand(format, codes, scales)


def _epilogue_operand(name: str, position: int, spec: TensorSpec, out_shape: tuple[int, ...]) -> View:
    return _flatten(position, broadcast(name, spec, out_shape))


def _flatten(position: int, spec: TensorSpec) -> View:
    shape = torch.Size((math.prod(spec.shape[:-1]), spec.shape[-1]))
    axes = [(size, stride) for size, stride in zip(spec.shape[:-1], spec.strides, strict=False) if size > 1]
    if all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes)):
        # A single row has any pitch. That which further rows would have selects the same binary as theirs.
        lone_pitch = spec.strides[-2] if len(spec.shape) > 1 else shape[1] * spec.strides[-1]
        pitch = axes[-1][1] if axes else lone_pitch
        return View(position, spec._replace(shape=shape, strides=(pitch, spec.strides[-1])), None)
    return View(position, contiguous_spec(shape, spec.dtype, spec.device), tuple(spec.shape))
