"""Packs a backward pass's buffers into the arguments that the kernels of either backend take."""

import dataclasses
from typing import NamedTuple, Self

import triton
import triton.language as tl

from tilewright.kda.backward.buffers import filled_specs
from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.backward.workspace import HeadWorkspace
from tilewright.kda.common.arguments import KdaCall
from tilewright.kda.problem import KdaInputs
from tilewright.primitives.strided import Strided, strides_of
from tilewright.primitives.varlen import Sequences, Span, chunk_at
from tilewright.runtime.tensors import Buffer

D_OUT, D_FINAL, SCRATCH, FILLED = range(len(KdaInputs._fields), len(KdaInputs._fields) + 4)
"""A program takes the inputs, then the first three of these, then the buffers of `filled_specs`."""


class Heads(NamedTuple):
    """The value heads of one pass."""

    first: tl.int64
    size: tl.int64


class TokenGradients(NamedTuple):
    """With a gate for each channel, q's and k's gradients have a head for each value head."""

    q: Strided
    k: Strided
    g: Strided
    v: Strided
    beta: Strided
    parameters: tl.tensor
    """[chunks, HV, 2, K]: each chunk's share of the gradients of `A_log` and of `dt_bias`.

    With a gate for each head, the last axis has one entry.
    """
    END: tl.constexpr = tl.constexpr(0)  # see `tilewright.runtime.kernel`


class BackwardCall(NamedTuple):
    forward: KdaCall
    reverse: KdaCall
    """The call whose values are the output's gradient, and whose states are the states' gradients."""
    targets: TokenGradients | None
    """None if only the initial state's gradient is wanted."""
    passes: list[Heads]

    @classmethod
    def describe(cls, backward: BackwardProblem, workspace: HeadWorkspace) -> Self:
        problem, specs = backward.forward, filled_specs(backward, workspace)
        buffers = {name: Buffer(n, spec.dtype) for n, (name, spec) in enumerate(specs.items(), FILLED)}
        forward, targets = KdaCall.describe(dataclasses.replace(problem, output_final_state=False)), None
        if not backward.state_only:
            rows = {x: Strided(buffers[x], strides_of(specs[x])) for x in ("q", "k", "g", "v", "beta")}
            targets = TokenGradients(**rows, parameters=buffers.get("parameters"))
        heads, most = problem.value_heads, workspace.heads_per_pass
        passes = [Heads(first, min(most, heads - first)) for first in range(0, heads, most)]
        return cls(forward, _reversed(forward, backward, buffers.get("initial_state")), targets, passes)


def _reversed(call: KdaCall, backward: BackwardProblem, d_initial: Buffer | None) -> KdaCall:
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


@triton.jit
def rows_of_record(
    sequences: Sequences, heads: Heads, index: tl.tensor, TOKENS: tl.constexpr
) -> tuple[Span, tl.tensor]:
    """The rows and the head of a pass's `index`-th record. A spare one has no rows, as `end <= start`."""
    size = heads.size.to(tl.int32)
    rows, _ = chunk_at(sequences, (index // size).to(tl.int64), TOKENS)
    return rows, heads.first + index % size
