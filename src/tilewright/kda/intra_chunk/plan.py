"""Which calls the tuned backends take."""

import math

import torch

from tilewright.kda.problem import Gate, KdaProblem

DIM = 128
CHUNK, REGISTERS = 32, 168
"""The tokens in a chunk, and the registers of each thread that prepares one."""
ANCHOR_BITS = 7 * 23
"""The most bits of decay that one anchor spans: those of half a tile after its first token, for any gate."""
TILE_BITS = 125
"""The most bits of decay over a tile that has only one anchor. That decay must be a normal float32."""


def one_anchor_serves(problem: KdaProblem) -> bool:
    """Whether the gate's bound keeps a whole tile within `TILE_BITS`. That holds down to -5.4."""
    return problem.gate == Gate.BOUNDED and -problem.lower_bound / math.log(2) * (CHUNK // 2) <= TILE_BITS


def why_not_tuned(problem: KdaProblem) -> str | None:
    """What preparation needs, on any GPU."""
    if (problem.key_dim, problem.value_dim) != (DIM, DIM):
        return f"needs K = V = {DIM}, got K = {problem.key_dim} and V = {problem.value_dim}"
    if problem.dtypes not in ({torch.bfloat16}, {torch.float16}):
        return f"needs q, k and v all bfloat16 or all float16, got {sorted(map(str, problem.dtypes))}"
    if problem.out_dtype == torch.float32:
        return "writes no float32 output"
    return None
