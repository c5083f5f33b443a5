"""Packs a call's tensors into the arguments that the shared device functions take."""

from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.kda.problem import Inputs, Outputs, Problem
from tilewright.kda.slabs import Slabs
from tilewright.kda.stages.gates import Betas, Gates
from tilewright.kda.stages.sequences import Sequences, Slab
from tilewright.kda.stages.states import Carry, Pitches, Records, Snapshots, StateArray, States
from tilewright.kda.stages.strided import Strided, strides_of
from tilewright.runtime.tensors import TensorSpec, contiguous_spec


class Tokens(NamedTuple):
    """All that each token brings, but for its value."""

    q: Strided
    k: Strided
    gates: Gates
    betas: Betas
    scale: float
    heads: tl.int64
    """Value heads."""
    group: tl.int64
    """Value heads that share one head of q and k."""
    NORMALIZE: tl.constexpr


class Arguments:
    """Whatever does not depend on the tensors' addresses is worked out once, here."""

    def __init__(self, problem: Problem) -> None:
        specs = problem.specs
        self._problem = problem
        self._strides = [strides_of(spec) for spec in (specs.q, specs.k, specs.g, specs.beta)]
        self._forms = [tl.constexpr(x) for x in (problem.gate.value, problem.beta_ceiling, problem.normalize)]
        self._constants = [tl.constexpr(x) for x in (problem.pooled, problem.key_dim, problem.value_dim)]
        self._pool_size = 0 if specs.initial_state is None else specs.initial_state.shape[0]
        self._dense = self._pitches(contiguous_spec(problem.state_shape, torch.float32, specs.q.device))
        self._initial = specs.initial_state and self._pitches(specs.initial_state)
        self._snapshots = specs.snapshot_states and self._pitches(specs.snapshot_states)

    def sequences(self, inputs: Inputs[torch.Tensor]) -> Sequences:
        problem = self._problem
        return Sequences(
            inputs.cu_seqlens, problem.sequences, problem.tokens, inputs.state_indices, self._pool_size
        )

    def tokens(self, inputs: Inputs[torch.Tensor]) -> Tokens:
        problem = self._problem
        q, k, g, beta = self._strides
        gate_form, beta_ceiling, normalize = self._forms
        return Tokens(
            Strided(inputs.q, q),
            Strided(inputs.k, k),
            Gates(Strided(inputs.g, g), inputs.A_log, inputs.dt_bias, problem.lower_bound, gate_form),
            Betas(Strided(inputs.beta, beta), beta_ceiling),
            problem.scale,
            problem.value_heads,
            problem.value_heads // problem.heads,
            normalize,
        )

    def states(self, inputs: Inputs[torch.Tensor], outputs: Outputs, carry: Carry | None) -> States:
        initial = final = snapshots = records = None
        if self._initial:
            initial = StateArray(inputs.initial_state, self._initial)
        if inputs.state_indices is not None:
            final = initial
        elif outputs.final_state is not None:
            final = StateArray(outputs.final_state, self._dense)
        if self._snapshots:
            snapshots = Snapshots(
                StateArray(inputs.snapshot_states, self._snapshots), inputs.snapshot_offsets
            )
        if history := outputs.history:
            array = StateArray(history.states, self._dense)
            records = Records(array, history.first, len(history.states), self._problem.history_spacing)
        return States(initial, inputs.has_initial_state, final, snapshots, records, carry, *self._constants)

    def carry(self, scratch: torch.Tensor, slabs: Slabs) -> Carry:
        return Carry(scratch, slabs.operand_bytes // (4 * self._dense.VECTOR.value), self._dense)

    def _pitches(self, spec: TensorSpec) -> Pitches:
        vector, (entry, head, row, column) = spec.vector_width, spec.strides
        value, key = (row, column) if self._problem.state_v_first else (column, row)
        return Pitches(entry // vector, head // vector, *map(tl.constexpr, (vector, value, key)))


def schedule(problem: Problem, slabs: Slabs) -> list[tuple[Slab, int, int]]:
    """Each slab, with the blocks that it prepares and the pieces that it scans, over all heads.

    A sequence owns at least one slot, which bounds the pieces.
    """
    heads = problem.value_heads
    return [
        (Slab(first, end, index % 2), (end - first) * heads, min(problem.sequences, end - first) * heads)
        for index, (first, end) in enumerate(slabs.ranges())
    ]
