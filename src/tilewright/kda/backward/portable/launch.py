"""The backward kernels' launches, five for each pass."""

import dataclasses
from typing import Any

from tilewright.kda.backward.portable.buffers import filled_specs
from tilewright.kda.backward.portable.keys import KeyGradients, kda_backward_keys
from tilewright.kda.backward.portable.plan import BackwardPlan
from tilewright.kda.backward.portable.prepare import kda_backward_prepare
from tilewright.kda.backward.portable.records import BackwardTiles, Heads
from tilewright.kda.backward.portable.scan import kda_backward_recompute_states, kda_backward_state_gradients
from tilewright.kda.backward.portable.shared_keys import kda_backward_shared_keys
from tilewright.kda.backward.portable.values import kda_backward_values
from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.common.arguments import KdaCall
from tilewright.kda.problem import KdaInputs, KdaProblem
from tilewright.primitives.strided import Strided, strides_of
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import Buffer

D_OUT, D_FINAL, SCRATCH, FILLED = range(len(KdaInputs._fields), len(KdaInputs._fields) + 4)
"""A program takes the inputs, then the first three of these, then the buffers of `filled_specs`."""


def list_launches(backward: BackwardProblem, plan: BackwardPlan) -> list[Launch]:
    problem, specs = backward.forward, filled_specs(backward, plan)
    buffers = {name: Buffer(n, spec.dtype) for n, (name, spec) in enumerate(specs.items(), FILLED)}
    call = KdaCall.describe(dataclasses.replace(problem, output_final_state=False))
    reverse = _reversed(call, backward, buffers.get("initial_state"))
    tokens, d_out = call.tokens(), reverse.strided("v")
    scans = problem.sequences * (plan.padded_values // plan.value_tile)

    # Each step is a kernel, its programs for a group of heads, that group's size, and its own arguments.
    prepare = Kernel(kda_backward_prepare, num_warps=2, num_stages=min(plan.stages, 2))
    state_gradients = Kernel(kda_backward_state_gradients, plan.pdl and not backward.state_only, num_warps=4)
    steps: list[tuple[Kernel, int, int, tuple[Any, ...]]] = [
        (prepare, plan.chunks, 1, (tokens,)),
        (state_gradients, scans, 1, (d_out, reverse.states(None))),
    ]
    if not backward.state_only:
        d = {name: Strided(buffers[name], strides_of(specs[name])) for name in ("q", "k", "v", "g", "beta")}
        recompute_states = Kernel(kda_backward_recompute_states, num_warps=4)
        values = Kernel(kda_backward_values, num_warps=2, num_stages=2)
        keys = Kernel(kda_backward_keys, num_warps=4, num_stages=plan.stages)
        if problem.per_head:
            warps = 4 if plan.key_tile == 64 else 8  # Triton miscompiles 64 rows of wgmma on eight warps
            keys = Kernel(kda_backward_shared_keys, num_warps=warps, num_stages=plan.stages)
        targets = KeyGradients(d["q"], d["k"], d["g"], buffers.get("parameters"))
        steps.insert(1, (recompute_states, scans, 1, (call.strided("v"), call.states(None))))
        steps.append((values, plan.chunks, 1, (tokens.betas, d_out, d["v"], d["beta"])))
        steps.append((keys, plan.chunks, plan.heads_per_program, (tokens, d_out, targets)))

    scratch, sequences, tiles = Buffer(SCRATCH, plan.operand_dtype), call.sequences(), _tiles(problem, plan)
    firsts = range(0, problem.value_heads, plan.heads_per_pass)
    passes = [Heads(first, min(plan.heads_per_pass, problem.value_heads - first)) for first in firsts]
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
        **constants(RECORD_BYTES=plan.record_bytes, SCAN_STAGES=plan.stages),
        **constants(PRECISION=plan.precision, SPLIT_SOLVE=plan.split_solve, PDL=plan.pdl),
    )


def _reversed(call: KdaCall, backward: BackwardProblem, d_initial: Buffer | None) -> KdaCall:
    """The call whose values are `d_out`, and whose state goes from `d_final` to `d_initial`."""
    d_out = Buffer(D_OUT, backward.d_out.dtype, backward.d_out.aligned)
    d_final = backward.d_final and Buffer(D_FINAL, backward.d_final.dtype, backward.d_final.aligned)
    specs = call.problem.specs._replace(
        v=backward.d_out, initial_state=backward.d_final, has_initial_state=None
    )
    return KdaCall(
        dataclasses.replace(call.problem, specs=specs, output_final_state=d_initial is not None),
        call.inputs._replace(v=d_out, initial_state=d_final, has_initial_state=None),
        call.outputs._replace(final_state=d_initial),
    )
