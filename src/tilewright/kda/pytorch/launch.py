"""Walks the `torch` backend over sequences, one window of tokens at a time."""

import itertools

import torch
import torch.nn.functional as F

from tilewright.kda.check import check_boundaries
from tilewright.kda.problem import NORM_EPSILON, Gate, Inputs, Outputs, Problem
from tilewright.kda.pytorch.chunks import Operands, prepare, step
from tilewright.kda.pytorch.plan import TorchPlan


def run(problem: Problem, plan: TorchPlan, inputs: Inputs[torch.Tensor], outputs: Outputs) -> None:
    """On a GPU this reads `cu_seqlens` on the host, which the other backends never do."""
    if inputs.cu_seqlens is None:
        spans = [(entry, 0, problem.tokens) for entry in range(problem.batch)]
    else:
        boundaries = inputs.cu_seqlens.tolist()
        check_boundaries("cu_seqlens", boundaries, problem.tokens)
        spans = [(0, start, end) for start, end in itertools.pairwise(boundaries)]
        outputs.out[:, : boundaries[0]] = outputs.out[:, boundaries[-1] :] = 0
    with torch.autocast(outputs.out.device.type, enabled=False):
        for n, span in enumerate(spans):
            _run_sequence(problem, plan, inputs, outputs, n, *span)


def _run_sequence(
    problem: Problem,
    plan: TorchPlan,
    inputs: Inputs[torch.Tensor],
    outputs: Outputs,
    n: int,
    entry: int,
    start: int,
    end: int,
) -> None:
    def oriented(state: torch.Tensor) -> torch.Tensor:
        return state.mT if problem.state_v_first else state

    state = outputs.out.new_zeros(
        problem.value_heads, problem.key_dim, problem.value_dim, dtype=problem.state_dtype
    )
    if inputs.initial_state is not None:
        state.copy_(oriented(inputs.initial_state[n]))
    for first in range(start, end, plan.window):
        rows = slice(first, min(first + plan.window, end))
        operands = prepare(*(_in_chunks(x, plan.chunk) for x in _activate(problem, inputs, entry, rows)))
        for token, *chunk in zip(itertools.count(first, plan.chunk), *operands):
            if outputs.history is not None and (token - start) % problem.history_spacing == 0:
                record = outputs.history.first[n] + (token - start) // problem.history_spacing
                outputs.history.states[record] = oriented(state).to(outputs.history.states.dtype)
            out, state = step(state, Operands(*chunk))
            count = min(plan.chunk, end - token)
            outputs.out[entry, token : token + count] = out[:, :count].transpose(0, 1)
    if outputs.final_state is not None:
        outputs.final_state[n] = oriented(state)


def _activate(problem: Problem, inputs: Inputs[torch.Tensor], entry: int, rows: slice) -> list[torch.Tensor]:
    """q, k, v, the log decay and beta as the recurrence uses them, [tokens, HV, ...]."""
    dtype = problem.state_dtype
    q, k, v, g, beta = (x[entry, rows].to(dtype).contiguous() for x in inputs[:5])
    if problem.normalize:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    if problem.value_heads != problem.heads:
        q, k = (x.repeat_interleave(problem.value_heads // problem.heads, dim=1) for x in (q, k))
    if problem.gate != Gate.READY:
        x = g if inputs.dt_bias is None else g + inputs.dt_bias.to(dtype).view(g.shape[1:])
        rate = 1.0 if inputs.A_log is None else inputs.A_log.to(dtype).view(-1, 1).exp()
        if problem.gate == Gate.SOFTPLUS:
            g = -rate * F.softplus(x, threshold=40)
        else:
            g = problem.lower_bound * torch.sigmoid(rate * x)
    if problem.beta_ceiling:
        beta = problem.beta_ceiling * beta.sigmoid()
    return [q * problem.scale, k, v, g, beta]


def _in_chunks(x: torch.Tensor, chunk: int) -> torch.Tensor:
    """[tokens, heads, ...] as [chunks, heads, chunk, ...]. A padded token has no key and no decay."""
    padded = F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % chunk))
    return padded.unflatten(0, (-1, chunk)).transpose(1, 2).contiguous()
