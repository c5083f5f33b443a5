"""Checks the tensors of a KDA call against each other, and describes the call. Reads no contents."""

import math
from collections.abc import Sequence

import torch

from tilewright.kda.problem import Gate, KdaInputs, KdaOptions, KdaProblem
from tilewright.runtime.checks import (
    check_dtypes_and_devices,
    check_tensors,
    check_writable,
    count_sequences,
    expect_shape,
)
from tilewright.runtime.tensors import TensorSpec

REQUIRED = ("q", "k", "v", "g", "beta")


def check(specs: KdaInputs[TensorSpec], options: KdaOptions, history_entries: int = 0) -> KdaProblem:
    check_dtypes_and_devices(specs._fields, specs, REQUIRED)
    _check_tokens(specs)
    batch, tokens, heads, key_dim = specs.q.shape
    value_heads, value_dim = specs.v.shape[2:]
    _check_gate_parameters(specs, value_heads, key_dim)
    problem = KdaProblem(
        specs=specs,
        batch=batch,
        tokens=tokens,
        sequences=count_sequences("q", batch, specs.cu_seqlens),
        heads=heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        scale=key_dim**-0.5 if options.scale is None else options.scale,
        normalize=options.use_qk_l2norm_in_kernel,
        gate=_gate_form(options),
        lower_bound=options.lower_bound or 0.0,
        beta_ceiling=_beta_ceiling(options),
        state_v_first=options.state_v_first,
        output_final_state=options.output_final_state and specs.state_indices is None,
        history_spacing=options.history_spacing,
        history_entries=history_entries,
        recurrent=options.recurrent,
        batch_invariant=options.batch_invariant,
    )
    _check_states(problem)
    _check_buffers(problem)
    return problem


def check_types(inputs: KdaInputs[torch.Tensor]) -> None:
    check_tensors(KdaInputs._fields, inputs, REQUIRED)


def _check_tokens(specs: KdaInputs[TensorSpec]) -> None:
    for name, spec, axes in (("q", specs.q, "[B, T, H, K]"), ("v", specs.v, "[B, T, HV, V]")):
        if len(spec.shape) != 4 or spec.shape[2] == 0 or spec.shape[3] == 0:
            raise ValueError(
                f"{name} must have shape {axes}, with heads and channels, got {list(spec.shape)}"
            )
    batch, tokens, heads, key_dim = specs.q.shape
    value_heads, value_dim = specs.v.shape[2:]
    expect_shape("k", specs.k, "[B, T, H, K]", specs.q.shape)
    expect_shape("v", specs.v, "[B, T, HV, V]", (batch, tokens, value_heads, value_dim))
    if value_heads % heads != 0:
        raise ValueError(f"v must have a multiple of q's {heads} heads, got {value_heads}")

    def rows(spec: TensorSpec) -> int:
        """Servers pad g and beta past q when they capture a packed batch in a graph."""
        padded = specs.cu_seqlens is not None and len(spec.shape) > 1 and spec.shape[1] > tokens
        return spec.shape[1] if padded else tokens

    if len(specs.g.shape) == 3:
        expect_shape("g", specs.g, "[B, T, HV]", (batch, rows(specs.g), value_heads))
    else:
        expect_shape("g", specs.g, "[B, T, HV, K]", (batch, rows(specs.g), value_heads, key_dim))
    expect_shape("beta", specs.beta, "[B, T, HV]", (batch, rows(specs.beta), value_heads))


def _check_gate_parameters(specs: KdaInputs[TensorSpec], value_heads: int, key_dim: int) -> None:
    """Axes of size 1 are free: models store `A_log` as [1, 1, HV, 1], for one."""

    def squeeze(shape: Sequence[int]) -> list[int]:
        return [size for size in shape if size != 1]

    per_head = len(specs.g.shape) == 3
    for name in ("A_log", "dt_bias") if per_head else ("A_log",):
        if (spec := getattr(specs, name)) is not None and squeeze(spec.shape) != squeeze([value_heads]):
            raise ValueError(f"{name} must have shape [HV] = [{value_heads}], got {list(spec.shape)}")
    flat, square = [value_heads * key_dim], [value_heads, key_dim]
    if (
        specs.dt_bias
        and not per_head
        and squeeze(specs.dt_bias.shape) not in (squeeze(flat), squeeze(square))
    ):
        raise ValueError(
            f"dt_bias must have shape [HV * K] = {flat} or [HV, K] = {square}, "
            f"got {list(specs.dt_bias.shape)}"
        )


def _check_states(problem: KdaProblem) -> None:
    specs, matrix = problem.specs, "V, K" if problem.state_v_first else "K, V"
    for name in ("state_indices", "has_initial_state", "snapshot_offsets", "snapshot_indices"):
        if (spec := getattr(specs, name)) is not None:
            expect_shape(name, spec, "[N]", [problem.sequences])
    if specs.initial_state is None:
        if problem.pooled:
            raise ValueError("state_indices needs initial_state, the pool that it indexes")
    elif problem.pooled:
        shape = (*specs.initial_state.shape[:1], *problem.state_shape[1:])
        expect_shape("initial_state", specs.initial_state, f"[slots, HV, {matrix}]", shape)
    else:
        expect_shape("initial_state", specs.initial_state, f"[N, HV, {matrix}]", problem.state_shape)
    if (specs.snapshot_offsets is None) != (specs.snapshot_states is None):
        raise ValueError("snapshot_offsets and snapshot_states go together, but only one was given")
    if specs.snapshot_indices is not None:
        if specs.snapshot_states is None:
            raise ValueError("snapshot_indices needs snapshot_offsets, and snapshot_states, which it indexes")
        shape = (*specs.snapshot_states.shape[:1], *problem.state_shape[1:])
        expect_shape("snapshot_states", specs.snapshot_states, f"[slots, HV, {matrix}]", shape)
    elif specs.snapshot_states is not None:
        expect_shape("snapshot_states", specs.snapshot_states, f"[N, HV, {matrix}]", problem.state_shape)


def _check_buffers(problem: KdaProblem) -> None:
    """Checks the buffers that the caller hands over to be written."""
    specs = problem.specs
    if specs.out is not None:
        expect_shape("out", specs.out, "[B, T, HV, V]", problem.out_shape)
        if specs.out.dtype != problem.out_dtype:
            raise TypeError(f"out must have the output's dtype, {problem.out_dtype}, got {specs.out.dtype}")
    check_writable("initial_state", specs.initial_state if problem.pooled else None)
    check_writable("snapshot_states", specs.snapshot_states)
    check_writable("out", specs.out)


def _gate_form(options: KdaOptions) -> Gate:
    if not options.use_gate_in_kernel:
        return Gate.READY
    if options.lower_bound is None:
        return Gate.SOFTPLUS
    if not -math.inf < options.lower_bound <= 0:
        raise ValueError(
            f"lower_bound is a log decay, so it must be finite and <= 0, got {options.lower_bound}"
        )
    return Gate.BOUNDED


def _beta_ceiling(options: KdaOptions) -> int:
    if options.use_beta_sigmoid_in_kernel:
        return 2 if options.allow_neg_eigval else 1
    if options.allow_neg_eigval:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel; double a ready beta yourself")
    return 0
