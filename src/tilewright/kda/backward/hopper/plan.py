"""Which backward passes the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass

import torch

from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.backward.workspace import HeadWorkspace, plan_passes
from tilewright.kda.intra_chunk.plan import CHUNK, DIM
from tilewright.kda.prefill.hopper import plan as prefill
from tilewright.runtime.device import PROVEN, Device
from tilewright.runtime.dispatch import Backend

BLOCK = 2 * CHUNK
STATE_ROWS = 2 * DIM + BLOCK
"""The rows of bf16 that the scans store for a block: its state, that state's gradient, and its writes."""
FACTOR_BYTES = 8 * 4 * BLOCK
"""The size of a block's eight float32 vectors, which `factors.py` describes."""


@dataclass(frozen=True)
class HopperBackwardPlan:
    solve_parts: int
    """The bf16 numbers that sum to each entry of a chunk's triangular solve, and to a pair's gradient.

    With a repeated key and beta near 2, the terms of either cancel.
    """
    chunk_bytes: int
    """The size of one chunk's operands."""
    workspace: HeadWorkspace
    """Its records are blocks. Scratch has all their states first, then their operands, then their factors."""
    halves: int
    """The halves of a state that one scanning CTA carries."""
    multiprocessors: int
    copies: dict[str, torch.dtype]
    """The tensors that are first copied, and into which dtype, since TMA or wgmma cannot take them."""


def plan(backward: BackwardProblem, device: Device) -> HopperBackwardPlan:
    problem, specs = backward.forward, backward.forward.specs
    parts = 1 + problem.may_overshoot
    chunk_bytes = prefill.chunk_bytes(parts, halfway=False) - problem.per_head * 3 * prefill.WIDE_BYTES
    wanted = {name: (getattr(specs, name), torch.bfloat16) for name in "qkv"}
    wanted["d_out"] = backward.d_out, torch.bfloat16
    if not problem.per_head:
        wanted["g"] = specs.g, torch.float32 if specs.g.dtype == torch.float64 else specs.g.dtype
    workspace = plan_passes(problem, BLOCK, 2 * DIM * STATE_ROWS + 2 * chunk_bytes + FACTOR_BYTES)
    # Two CTAs that share a state take quicker steps, but both read its operands. That pays until the scans
    # saturate the memory, which with a gate for each channel takes a third of the multiprocessors.
    scans = problem.sequences * workspace.heads_per_pass * (1 if backward.state_only else 2)
    return HopperBackwardPlan(
        solve_parts=parts,
        chunk_bytes=chunk_bytes,
        workspace=workspace,
        halves=1 if scans <= device.multiprocessors // (2 if problem.per_head else 3) else 2,
        multiprocessors=device.multiprocessors,
        copies={
            name: dtype for name, (x, dtype) in wanted.items() if x.dtype != dtype or x.vector_width == 1
        },
    )


BACKEND = Backend(
    name="hopper",
    decline=lambda backward, device: prefill.decline(backward.forward, device),
    plan=plan,
    launches="tilewright.kda.backward.hopper.launch",
    proven=PROVEN,
)
