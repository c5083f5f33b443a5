"""Which calls the `hopper` backend takes, and how it runs them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.kda.common.workspace import Workspace, plan_workspace
from tilewright.kda.intra_chunk.plan import CHUNK, DIM, why_not_tuned
from tilewright.kda.prefill.hopper.costs import FEWEST_STEPS, MAX_WORKERS, Bounds, bound_choices
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.device import PROVEN, Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import SCRATCH_ALIGNMENT, TensorSpec, round_up

WIDE_BYTES, SQUARE_BYTES, DECAY_BYTES = 2 * CHUNK * DIM, 2 * CHUNK * CHUNK, 4 * DIM
STAGE_BYTES = 32 << 10
"""The shared memory for the operands of one streamed chunk."""
FACTOR_BYTES = 4 * 4 * CHUNK
"""With a gate for each head, the room for a chunk's vectors, for each part of its solve."""
HALFWAY_BYTES = WIDE_BYTES // 2 + DECAY_BYTES
STATE_BYTES = 4 * DIM * DIM
ENTRY_WORDS = 16
"""The int32 words in one entry of the work table."""
LINE_WORDS = 32
"""The words in a cache line. A flag that many CTAs watch gets its own, or it can stall half the chip."""
SYNC_WORDS = (5 + LINE_WORDS) * MAX_WORKERS
"""The words of the sync flags, not counting the one for each entry of the work table."""
TABLE_BUDGET = 24 << 20
"""The most that both schedules' tables take, for a budget's worth of chunks."""


class TableLayout(NamedTuple):
    """The sizes of one schedule's `Tables`, and their byte offsets in scratch."""

    capacity: int
    words: int
    sync_flags: int
    work_table: int
    marks: int
    end: int


@dataclass(frozen=True)
class KdaHopperPlan:
    solve_parts: int
    """The bf16 numbers that sum to each entry of a chunk's triangular solve."""
    halfway: bool
    """Whether a state may be wanted halfway through a chunk."""
    copies_values: bool
    """Whether v is first copied into the output, because TMA cannot read it where it is.

    A scan reads each chunk of it before it writes there.
    """
    copies_keys: bool
    """Whether each pass first copies its rows of q and k into scratch, because one of them has no vectors."""
    keys_offset: int
    """Where those copies start, which is where the prepared operands end."""
    workspace: Workspace
    bounds: Bounds
    states_offset: int
    """Where the workers' states and maps start. They follow the workspace, and the tables follow them."""
    on_chip: TableLayout
    streamed: TableLayout

    @property
    def scratch_bytes(self) -> int:
        return self.streamed.end


def decline(problem: KdaProblem, device: Device) -> str | None:
    return device.why_no_hopper_kernels() or why_not_tuned(problem)


def plan(problem: KdaProblem, device: Device) -> KdaHopperPlan:
    units, parts = min(max(device.multiprocessors, 2), MAX_WORKERS), 1 + problem.may_overshoot
    halfway = problem.specs.snapshot_states is not None or problem.history_spacing % CHUNK != 0
    states_bytes, operand_bytes = 2 * units * STATE_BYTES, chunk_bytes(parts, halfway)
    copies_keys = min(problem.specs.q.vector_width, problem.specs.k.vector_width) == 1
    size = operand_bytes + copies_keys * 2 * WIDE_BYTES
    workspace = plan_workspace(problem, CHUNK, size, reserved=states_bytes + TABLE_BUDGET)
    bounds = bound_choices(problem, workspace.width, units)
    sequences = min(problem.sequences, workspace.width)
    keys_offset = workspace.operand_bytes // size * operand_bytes
    if not bounds.streamed:  # the passes stay as wide, which bounds the tables
        kept = (
            workspace.operand_bytes // size * head_chunk_bytes(parts) * (problem.per_head and bounds.prepared)
        )
        operands, scratch = (
            x - keys_offset + kept for x in (workspace.operand_bytes, workspace.scratch_bytes)
        )
        workspace, keys_offset = replace(workspace, operand_bytes=operands, scratch_bytes=scratch), kept
    states_offset = round_up(workspace.scratch_bytes, SCRATCH_ALIGNMENT)
    steps = workspace.width + (FEWEST_STEPS - 1) * sequences
    on_chip = _lay_out(problem.value_heads, sequences, steps * bounds.on_chip, states_offset + states_bytes)
    return KdaHopperPlan(
        solve_parts=parts,
        halfway=halfway,
        copies_values=row_pitch(problem.specs.v) is None,
        copies_keys=copies_keys,
        keys_offset=keys_offset,
        workspace=workspace,
        bounds=bounds,
        states_offset=states_offset,
        on_chip=on_chip,
        streamed=_lay_out(problem.value_heads, sequences, workspace.width * bounds.streamed, on_chip.end),
    )


def _lay_out(heads: int, sequences: int, capacity: int, start: int) -> TableLayout:
    """Equal shares overrun the line by less than a step for each worker, or by less than one sequence."""
    entries = capacity and heads * capacity + max(MAX_WORKERS, capacity)
    words = capacity and round_up(SYNC_WORDS + entries, MAX_WORKERS)
    work_table = start + 4 * (words + LINE_WORDS)
    marks = work_table + 4 * ENTRY_WORDS * entries
    end = round_up(marks + 4 * (sequences + 1), SCRATCH_ALIGNMENT)
    return TableLayout(
        capacity=capacity, words=words, sync_flags=start, work_table=work_table, marks=marks, end=end
    )


def chunk_bytes(solve_parts: int, halfway: bool) -> int:
    """The size of a chunk's operands in scratch. `streamed/scratch.py` has their layout."""
    return 3 * WIDE_BYTES + DECAY_BYTES + (1 + solve_parts) * SQUARE_BYTES + halfway * HALFWAY_BYTES


def head_chunk_bytes(solve_parts: int) -> int:
    """The same with a gate for each head. `per_head/scratch.py` has the layout."""
    return solve_parts * FACTOR_BYTES + (1 + solve_parts) * SQUARE_BYTES


def row_pitch(v: TensorSpec) -> int | None:
    """The pitch of v as a [B * T, HV * V] matrix, or None if TMA cannot see it as one."""
    (batch, tokens, heads, _), (batch_stride, token_stride, head_stride, _) = v.shape, v.strides
    pitch = token_stride if tokens > 1 else batch_stride if batch > 1 else heads * DIM
    rows_even = batch == 1 or batch_stride == tokens * pitch
    heads_adjacent = heads == 1 or head_stride == DIM
    return pitch if v.vector_width > 1 and rows_even and heads_adjacent and pitch >= heads * DIM else None


BACKEND = Backend(
    name="hopper", decline=decline, plan=plan, launches="tilewright.kda.prefill.hopper.launch", proven=PROVEN
)
