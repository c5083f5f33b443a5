"""The portable backward kernels' launches, five for each pass."""

from typing import Any

from tilewright.kda.backward.arguments import SCRATCH, BackwardCall
from tilewright.kda.backward.portable.keys import kda_backward_keys
from tilewright.kda.backward.portable.plan import BackwardPlan
from tilewright.kda.backward.portable.prepare import kda_backward_prepare
from tilewright.kda.backward.portable.records import BackwardTiles
from tilewright.kda.backward.portable.scan import kda_backward_recompute_states, kda_backward_state_gradients
from tilewright.kda.backward.portable.shared_keys import kda_backward_shared_keys
from tilewright.kda.backward.portable.values import kda_backward_values
from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import Buffer


def list_launches(backward: BackwardProblem, plan: BackwardPlan) -> list[Launch]:
    problem, chunks = backward.forward, plan.workspace.chunks
    call, reverse, targets, passes = BackwardCall.describe(backward, plan.workspace)
    tokens, d_out = call.tokens(), reverse.strided("v")
    scans = problem.sequences * (plan.padded_values // plan.value_tile)

    # Each step is a kernel, its programs for a group of heads, that group's size, and its own arguments.
    prepare = Kernel(kda_backward_prepare, num_warps=2, num_stages=min(plan.stages, 2))
    state_gradients = Kernel(kda_backward_state_gradients, plan.pdl and not backward.state_only, num_warps=4)
    steps: list[tuple[Kernel, int, int, tuple[Any, ...]]] = [
        (prepare, chunks, 1, (tokens,)),
        (state_gradients, scans, 1, (d_out, reverse.states(None))),
    ]
    if targets is not None:
        recompute_states = Kernel(kda_backward_recompute_states, num_warps=4)
        values = Kernel(kda_backward_values, num_warps=2, num_stages=2)
        keys = Kernel(kda_backward_keys, num_warps=4, num_stages=plan.stages)
        if problem.per_head:
            warps = 4 if plan.key_tile == 64 else 8  # Triton miscompiles 64 rows of wgmma on eight warps
            keys = Kernel(kda_backward_shared_keys, num_warps=warps, num_stages=plan.stages)
        steps.insert(1, (recompute_states, scans, 1, (call.strided("v"), call.states(None))))
        steps.append((values, chunks, 1, (tokens.betas, d_out, targets.v, targets.beta)))
        steps.append((keys, chunks, plan.workspace.heads_per_program, (tokens, d_out, targets)))

    scratch, sequences, tiles = Buffer(SCRATCH, plan.operand_dtype), call.sequences(), _tiles(problem, plan)
    return [
        kernel(programs * heads.size // group, scratch, sequences, heads, tiles, *args)
        for heads in passes
        for kernel, programs, group, args in steps
    ]


def _tiles(problem: KdaProblem, plan: BackwardPlan) -> BackwardTiles:
    return BackwardTiles(
        **constants(K=problem.key_dim, V=problem.value_dim, PADDED_V=plan.padded_values),
        **constants(KEY_TILE=plan.key_tile, KEY_SLICE=plan.key_slice, KEY_PART=plan.key_part),
        **constants(VALUE_TILE=plan.value_tile, VALUE_SLICE=plan.value_slice),
        **constants(RECORD_BYTES=plan.workspace.record_bytes, SCAN_STAGES=plan.stages),
        **constants(PRECISION=plan.precision, SPLIT_SOLVE=plan.split_solve, PDL=plan.pdl),
    )
