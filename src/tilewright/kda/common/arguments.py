"""Packs a call's buffers into the arguments that the shared device functions take."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
import triton.language as tl

from tilewright.kda.common.gates import Betas, Gates
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import Carry, Pitches, Records, SnapshotRows, Snapshots, StateArray, States
from tilewright.kda.common.workspace import Workspace
from tilewright.kda.problem import KdaInputs, KdaProblem, Outputs
from tilewright.primitives.strided import Strided, strides_of
from tilewright.primitives.varlen import Sequences
from tilewright.runtime.checks import INDEX_DTYPES
from tilewright.runtime.kernel import constants
from tilewright.runtime.tensors import Buffer, TensorSpec, contiguous_spec

SCALARS = ("beta", "A_log", *INDEX_DTYPES)
"""Inputs that are read one element at a time. Hosts slice them anywhere, so alignment selects no binary."""


class Tokens(NamedTuple):
    """The kernel argument that holds all of a token's inputs except its value."""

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


class KdaCall(NamedTuple):
    """A problem, and stand-ins for its tensors. A program takes the inputs, the outputs, then scratch."""

    problem: KdaProblem
    inputs: KdaInputs[Any]
    outputs: Outputs[Any]

    @classmethod
    def describe(cls, problem: KdaProblem) -> Self:
        specs = enumerate(problem.specs._asdict().items())
        scalars = (*SCALARS, "g", "dt_bias") if problem.per_head else SCALARS
        inputs = (x and Buffer(n, x.dtype, x.aligned and name not in scalars) for n, (name, x) in specs)
        dtypes = (problem.out_dtype, problem.state_dtype, problem.specs.k.dtype, torch.int64)
        outputs = (Buffer(n, dtype) for n, dtype in enumerate(dtypes, len(KdaInputs._fields)))
        return cls(problem, KdaInputs._make(inputs), Outputs._make(outputs))

    def scratch(self, dtype: torch.dtype, offset: int = 0) -> Buffer:
        return Buffer(len(self.inputs) + len(self.outputs), dtype, offset=offset)

    def strided(self, name: str) -> Strided:
        return Strided(getattr(self.inputs, name), strides_of(getattr(self.problem.specs, name)))

    def sequences(self) -> Sequences:
        problem, inputs, pool = self.problem, self.inputs, self.problem.specs.initial_state
        slots = 0 if pool is None else pool.shape[0]
        return Sequences(inputs.cu_seqlens, problem.sequences, problem.tokens, inputs.state_indices, slots)

    def tokens(self) -> Tokens:
        problem, inputs = self.problem, self.inputs
        fixed = constants(form=problem.gate.value, PER_HEAD=problem.per_head)
        return Tokens(
            q=self.strided("q"),
            k=self.strided("k"),
            gates=Gates(self.strided("g"), inputs.A_log, inputs.dt_bias, problem.lower_bound, **fixed),
            betas=Betas(self.strided("beta"), tl.constexpr(problem.beta_ceiling)),
            scale=problem.scale,
            heads=problem.value_heads,
            group=problem.value_heads // problem.heads,
            NORMALIZE=tl.constexpr(problem.normalize),
        )

    def states(self, carry: Carry | None) -> States:
        problem, inputs, outputs, specs = *self, self.problem.specs
        initial = final = snapshots = rows = history = None
        if specs.initial_state is not None:
            initial = StateArray(inputs.initial_state, self._pitches(specs.initial_state))
        if problem.pooled:
            final = initial
        elif problem.output_final_state:
            final = StateArray(outputs.final_state, self._pitches())
        if specs.snapshot_states is not None:
            array = StateArray(inputs.snapshot_states, self._pitches(specs.snapshot_states))
            snapshots = Snapshots(array, inputs.snapshot_offsets)
            if specs.snapshot_indices is not None:
                rows = SnapshotRows(inputs.snapshot_indices, specs.snapshot_states.shape[0])
        if problem.history_spacing:
            array = StateArray(outputs.history, self._pitches())
            history = Records(array, outputs.first_entries, problem.history_entries, problem.history_spacing)
        fixed = constants(POOLED=problem.pooled, K=problem.key_dim, V=problem.value_dim)
        return States(initial, inputs.has_initial_state, final, snapshots, rows, history, carry, **fixed)

    def carry(self, workspace: Workspace) -> Carry:
        pitches = self._pitches()
        offset = workspace.operand_bytes // (4 * pitches.VECTOR.value)
        return Carry(self.scratch(torch.float32), offset, pitches)

    def _pitches(self, spec: TensorSpec | None = None) -> Pitches:
        """The strides of an array of states, by default those of a fresh array."""
        problem = self.problem
        spec = spec or contiguous_spec((2, *problem.state_shape[1:]), torch.float32, problem.device)
        vector, (entry, head, row, column) = spec.vector_width, spec.strides
        value, key = (row, column) if problem.state_v_first else (column, row)
        return Pitches(entry // vector, head // vector, **constants(VECTOR=vector, VALUE=value, KEY=key))


def schedule(problem: KdaProblem, workspace: Workspace) -> Iterator[tuple[WorkspacePass, int, int]]:
    """Each workspace pass, with the chunks that it prepares and the segments that it scans, over all heads.

    A sequence owns at least one chunk index, which bounds the segments.
    """
    heads = problem.value_heads
    for index, (first, end) in enumerate(workspace.ranges()):
        chunks, segments = heads * (end - first), heads * min(problem.sequences, end - first)
        yield WorkspacePass(first, end, index % 2), chunks, segments
