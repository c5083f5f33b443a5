"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.kda.problem import Problem
from tilewright.kda.slabs import Slabs, plan_slabs
from tilewright.runtime.device import Device
from tilewright.runtime.tensors import TensorSpec

DIM = 128
TOKEN_BYTES = 3 * DIM * 2 + 4 * 16 * 2
"""Scratch for one token of one head: three rows of bf16, and its share of up to four 512-byte tiles."""


@dataclass(frozen=True)
class HopperPlan:
    block: int
    """Tokens in a pipeline stage, and in one CTA of preparation."""
    stages: int
    solve_parts: int
    """The bf16 numbers that sum to each entry of a chunk's triangular solve."""
    stage_values: bool
    """Whether v is first copied into the output, because TMA cannot read it where it is."""
    slabs: Slabs


def decline(problem: Problem, device: Device) -> str | None:
    return device.why_no_hopper_kernels() or why_not_tuned(problem)


def why_not_tuned(problem: Problem) -> str | None:
    """What preparation needs, on any GPU."""
    if (problem.key_dim, problem.value_dim) != (DIM, DIM):
        return f"needs K = V = {DIM}, got K = {problem.key_dim} and V = {problem.value_dim}"
    if problem.dtypes not in ({torch.bfloat16}, {torch.float16}):
        return f"needs q, k and v all bfloat16 or all float16, got {sorted(map(str, problem.dtypes))}"
    return None


def plan(problem: Problem, device: Device) -> HopperPlan:
    block = 64
    slabs = plan_slabs(problem, block, block * TOKEN_BYTES)
    stage_values = row_pitch(problem.specs.v) is None
    return HopperPlan(
        block, stages=3, solve_parts=1 + problem.may_overshoot, stage_values=stage_values, slabs=slabs
    )


def row_pitch(v: TensorSpec) -> int | None:
    """The pitch of v as a [B * T, HV * V] matrix, or None if TMA cannot see it as one."""
    (batch, tokens, heads, _), (batch_stride, token_stride, head_stride, _) = v.shape, v.strides
    pitch = token_stride if tokens > 1 else batch_stride if batch > 1 else heads * DIM
    rows_even = batch == 1 or batch_stride == tokens * pitch
    heads_adjacent = heads == 1 or head_stride == DIM
    return pitch if v.vector_width > 1 and rows_even and heads_adjacent and pitch >= heads * DIM else None
