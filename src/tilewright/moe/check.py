"""Checks the tensors of a `moe` call against each other, and describes the call. Reads no contents."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.epilogues.operands import parse_graph
from tilewright.gemm.check import size_k
from tilewright.gemm.problem import PLAIN, MatmulOperand
from tilewright.moe.problem import MoeInputs, MoeOptions, MoeProblem, Projection
from tilewright.quant.formats import FORMATS
from tilewright.runtime.tensors import View, check_devices, check_dtype


def check(specs: Sequence[Any], options: MoeOptions) -> MoeProblem:
    inputs: MoeInputs[Any] = MoeInputs._make(specs)
    tokens, hidden, inner = check_tensors(inputs, options)
    views: Any = MoeInputs._make(spec and View(n, spec) for n, spec in enumerate(specs))
    gate_up = _weight(options.gate_up_format, views.gate_up, views.gate_up_scales)
    down = _weight(options.down_format, views.down, views.down_scales)
    return MoeProblem(
        x=MatmulOperand(options.x_format, views.x, views.x_scales),
        gate_up=Projection(*gate_up, views.gate_up_bias, hidden, inner, parse_graph(options.graph)),
        down=Projection(*down, views.down_bias, inner, hidden, None),
        expert_ids=views.expert_ids,
        expert_weights=views.expert_weights,
        tokens=tokens,
        top_k=inputs.expert_ids.shape[1],
        experts=inputs.down.shape[0],
        interleaved=options.interleaved,
        out_dtype=out_dtype(inputs.x.dtype, options),
    )


def check_tensors(inputs: MoeInputs[Any], options: MoeOptions) -> tuple[int, int, int]:
    """Takes tensors or specs, and returns T, H and I."""
    if options.x_format not in (PLAIN, "mxfp4"):
        raise ValueError(f"x must be a plain tensor or MXFP4, got {options.x_format}")
    x, gate_up = _shape(inputs.x, options.x_format), _shape(inputs.gate_up, options.gate_up_format)
    if len(x) != 2:
        raise ValueError(f"x must have shape [T, H], got {x}")
    if len(gate_up) != 3 or gate_up[1] % 2 or gate_up[2] != x[1]:
        raise ValueError(f"gate_up must have shape [E, 2 I, H] with x's H = {x[1]}, got {gate_up}")
    (tokens, hidden), (experts, both, _), ids = x, gate_up, _shape(inputs.expert_ids)
    if len(ids) != 2 or ids[0] != tokens:
        raise ValueError(f"expert_ids must have shape [T, top_k] with x's T = {tokens}, got {ids}")
    for name, axes, want, format in (
        ("down", "E, H, I", [experts, hidden, both // 2], options.down_format),
        ("expert_weights", "T, top_k", ids, PLAIN),
        ("gate_up_bias", "E, 2 I", [experts, both], PLAIN),
        ("down_bias", "E, H", [experts, hidden], PLAIN),
    ):
        if (given := getattr(inputs, name)) is not None and (got := _shape(given, format)) != want:
            raise ValueError(f"{name} must have shape [{axes}] = {want}, got {got}")
    _check_dtypes(inputs, options)
    check_devices(MoeInputs._fields, inputs)
    return tokens, hidden, both // 2


def out_dtype(x_dtype: torch.dtype, options: MoeOptions) -> torch.dtype:
    return x_dtype if options.x_format == PLAIN else torch.bfloat16


def _shape(codes: Any, format: str = PLAIN) -> list[int]:
    return [*codes.shape[:-1], size_k(codes, format)] if len(codes.shape) else []


def _check_dtypes(inputs: MoeInputs[Any], options: MoeOptions) -> None:
    dtype = out_dtype(inputs.x.dtype, options)
    check_dtype("x", dtype)
    check_dtype("expert_ids", inputs.expert_ids.dtype, (torch.int32, torch.int64))
    for name in ("expert_weights", "gate_up_bias", "down_bias"):
        if (given := getattr(inputs, name)) is not None:
            check_dtype(name, given.dtype)
    for name, format in (("gate_up", options.gate_up_format), ("down", options.down_format)):
        if format == PLAIN and (got := getattr(inputs, name).dtype) != dtype:
            raise TypeError(f"{name} must have x's dtype, {dtype}, or be quantised; got {got}")


def _weight(format: str, codes: View, scales: View | None) -> tuple[MatmulOperand, View | None]:
    """A `Projection`'s weight and row scales."""
    if scales is None or FORMATS[format].group is not None:
        return MatmulOperand(format, codes, scales), None
    rows = scales.spec._replace(shape=scales.spec.shape[:2], strides=scales.spec.strides[:2])
    return MatmulOperand(format, codes, None), View(scales.position, rows)
