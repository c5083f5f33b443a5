"""Walks the `torch` backend over sequences, one window of tokens at a time.

On a CPU, short sequences of one length form a group, whose states are scanned as if they were more heads.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tilewright.kda.problem import NORM_EPSILON, SNAPSHOT_STEP, Gate, KdaInputs, KdaProblem, Outputs
from tilewright.kda.pytorch.chunks import ChunkOperands, prepare, step
from tilewright.kda.pytorch.plan import TorchPlan
from tilewright.runtime.checks import check_boundaries


class Sequence(NamedTuple):
    number: int
    entry: int
    """The sequence's row in the batch."""
    start: int
    end: int
    slot: int
    """The sequence's slot in the pool, or else its entry in the initial and the final states."""
    has_initial_state: bool
    snapshot_offset: int
    snapshot_row: int


def run(
    problem: KdaProblem, plan: TorchPlan, inputs: KdaInputs[torch.Tensor], outputs: Outputs[torch.Tensor]
) -> None:
    """Runs a call. On a GPU this reads boundaries and indices on the host, which no other backend does."""
    if problem.sequences == 0:
        outputs.out.zero_()
        return
    if outputs.out.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("KDA cannot be captured in a CUDA graph on the 'torch' backend")
    sequences = list_sequences(problem, inputs)
    outputs.out[:, : sequences[0].start] = outputs.out[:, sequences[-1].end :] = 0
    pool = inputs.initial_state if problem.pooled else None
    by_length = collections.defaultdict(list)
    for sequence in sequences:
        if pool is None or 0 <= sequence.slot < len(pool):
            by_length[sequence.end - sequence.start].append(sequence)
        else:
            outputs.out[sequence.entry, sequence.start : sequence.end] = 0
    with torch.autocast(outputs.out.device.type, enabled=False):
        for length, alike in by_length.items():
            size = max(min(plan.group, plan.window // max(length, 1)), 1)
            for first in range(0, len(alike), size):
                _run_group(problem, plan, inputs, outputs, alike[first : first + size])


def list_sequences(problem: KdaProblem, inputs: KdaInputs[torch.Tensor]) -> list[Sequence]:
    count = problem.sequences
    if inputs.cu_seqlens is None:
        spans = [(entry, 0, problem.tokens) for entry in range(count)]
    else:
        boundaries = inputs.cu_seqlens.tolist()
        check_boundaries("cu_seqlens", boundaries, problem.tokens)
        spans = [(0, start, end) for start, end in itertools.pairwise(boundaries)]
    slots = range(count) if inputs.state_indices is None else inputs.state_indices.tolist()
    resumes = [True] * count if inputs.has_initial_state is None else inputs.has_initial_state.tolist()
    offsets = [-1] * count if inputs.snapshot_offsets is None else inputs.snapshot_offsets.tolist()
    rows = range(count) if inputs.snapshot_indices is None else inputs.snapshot_indices.tolist()
    return [Sequence(n, *spans[n], slots[n], resumes[n], offsets[n], rows[n]) for n in range(count)]


def _run_group(
    problem: KdaProblem,
    plan: TorchPlan,
    inputs: KdaInputs[torch.Tensor],
    outputs: Outputs[torch.Tensor],
    group: list[Sequence],
) -> None:
    length, history = group[0].end - group[0].start, outputs.history
    firsts = [] if outputs.first_entries is None else outputs.first_entries.tolist()
    entries, starts = torch.tensor([(x.entry, x.start) for x in group], device=problem.device).T
    rows = starts + torch.arange(length, device=problem.device)[:, None]  # [tokens, sequences]
    snapshots: dict[int, torch.Tensor] = {}

    def record(position: int, states: torch.Tensor) -> None:
        """Keeps what is wanted of the states that enter this position."""
        for sequence, state in zip(group, oriented(problem, states), strict=True):
            if position == sequence.snapshot_offset:
                snapshots[sequence.number] = state
            if history is not None and position < length and position % problem.history_spacing == 0:
                history[firsts[sequence.number] + position // problem.history_spacing] = state

    states, size = open_states(problem, inputs, group), plan.chunk_for(length)
    for first in range(0, length, plan.window):
        window = prepare_window(problem, size, inputs, entries, rows[first : first + plan.window])
        for position, chunk in zip(itertools.count(first, size), window):
            if history is not None or inputs.snapshot_states is not None:
                record(position, states)
            out, flat = step(states.flatten(0, 1), chunk)
            states, here = flat.view(states.shape), rows[position : position + size]
            out = out[:, : len(here)].transpose(0, 1).unflatten(1, (len(group), -1))
            outputs.out[entries, here] = out.to(outputs.out.dtype)
    if length % SNAPSHOT_STEP == 0:
        record(length, states)

    final = inputs.initial_state if problem.pooled else outputs.final_state
    for sequence, state in zip(group, oriented(problem, states), strict=True):
        if final is not None:
            final[sequence.slot] = state
        target, row = inputs.snapshot_states, sequence.snapshot_row
        if target is not None and sequence.snapshot_offset >= 0 and 0 <= row < len(target):
            target[row] = snapshots.get(sequence.number, torch.nan)


def oriented(problem: KdaProblem, state: torch.Tensor) -> torch.Tensor:
    """Converts states from the caller's layout to [K, V], or back."""
    return state.mT if problem.state_v_first else state


def open_states(problem: KdaProblem, inputs: KdaInputs[torch.Tensor], group: list[Sequence]) -> torch.Tensor:
    """The states with which the sequences start, as [sequences, HV, K, V]."""
    shape = (len(group), problem.value_heads, problem.key_dim, problem.value_dim)
    states = inputs.q.new_empty(shape, dtype=problem.state_dtype)
    for sequence, state in zip(group, states, strict=True):
        if inputs.initial_state is not None and sequence.has_initial_state:
            state.copy_(oriented(problem, inputs.initial_state[sequence.slot]))
        else:
            state.zero_()
    return states


def prepare_window(
    problem: KdaProblem, chunk: int, inputs: KdaInputs[torch.Tensor], entries: Any, rows: Any
) -> Iterator[ChunkOperands]:
    """`entries` and `rows` index the first two axes, and select [tokens] or [tokens, sequences]."""
    window = prepare(*(_in_chunks(x, chunk) for x in _activate(problem, inputs, entries, rows)))
    return itertools.starmap(ChunkOperands, zip(*(x.unbind() for x in window), strict=True))


def _activate(
    problem: KdaProblem, inputs: KdaInputs[torch.Tensor], entries: Any, rows: Any
) -> list[torch.Tensor]:
    """q, k, v, the log decay and beta as the recurrence uses them, [tokens, heads of all sequences, ...]."""
    dtype = problem.state_dtype
    q, k, v, g, beta = (x[entries, rows].to(dtype).contiguous() for x in inputs[:5])
    if problem.normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    if problem.value_heads != problem.heads:
        q, k = (x.repeat_interleave(problem.value_heads // problem.heads, dim=-2) for x in (q, k))
    if problem.per_head:
        g = g[..., None]
    if problem.gate != Gate.READY:
        x = g if inputs.dt_bias is None else g + inputs.dt_bias.to(dtype).view(g.shape[-2:])
        rate = 1.0 if inputs.A_log is None else inputs.A_log.to(dtype).view(-1, 1).exp()
        if problem.gate == Gate.SOFTPLUS:
            g = -rate * F.softplus(x, threshold=40)
        else:
            g = problem.lower_bound * torch.sigmoid(rate * x)
    if problem.beta_ceiling:
        beta = problem.beta_ceiling * beta.sigmoid()
    return [*(x.flatten(1, -2) for x in (q * problem.scale, k, v, g)), beta.flatten(1)]


def _in_chunks(x: torch.Tensor, chunk: int) -> torch.Tensor:
    """[tokens, heads, ...] as [chunks, heads, chunk, ...]. A padded token has no key and no decay."""
    padded = F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % chunk))
    return padded.unflatten(0, (-1, chunk)).transpose(1, 2).contiguous()
