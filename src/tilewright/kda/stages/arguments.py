"""Packs a call's tensors into the arguments that the shared device functions take."""

from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.kda.problem import Inputs, Outputs, Problem
from tilewright.kda.slabs import Slabs
from tilewright.kda.stages.gates import Betas, Gates
from tilewright.kda.stages.sequences import Sequences, Slab
from tilewright.kda.stages.states import Records, States
from tilewright.kda.stages.strided import Strided, strides_of


class Tokens(NamedTuple):
    """All that preparation reads."""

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

    def __init__(self, problem: Problem, slabs: Slabs) -> None:
        specs = problem.specs
        self.problem = problem
        self.slabs = [Slab(first, end, index % 2) for index, (first, end) in enumerate(slabs.ranges())]
        self._carry_offset = slabs.operand_bytes // 4
        self._strides = [strides_of(spec) for spec in (specs.q, specs.k, specs.g, specs.beta)]
        self._state_strides = None if specs.initial_state is None else strides_of(specs.initial_state)
        self._forms = [tl.constexpr(x) for x in (problem.gate.value, problem.beta_ceiling, problem.normalize)]
        self._matrix = [tl.constexpr(x) for x in (problem.key_dim, problem.value_dim, problem.state_v_first)]

    def sequences(self, inputs: Inputs[torch.Tensor]) -> Sequences:
        return Sequences(inputs.cu_seqlens, self.problem.sequences, self.problem.tokens)

    def tokens(self, inputs: Inputs[torch.Tensor]) -> Tokens:
        problem = self.problem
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

    def states(self, inputs: Inputs[torch.Tensor], outputs: Outputs, scratch: torch.Tensor) -> States:
        initial = None if self._state_strides is None else Strided(inputs.initial_state, self._state_strides)
        history = outputs.history
        records = history and Records(*history, len(history.states), self.problem.history_spacing)
        heads = self.problem.value_heads
        return States(
            initial, outputs.final_state, records, scratch, self._carry_offset, heads, *self._matrix
        )

    def pieces(self, slab: Slab) -> int:
        """The most sequences that can have a piece in the slab: each owns at least one slot."""
        return min(self.problem.sequences, slab.end - slab.first)
