"""What must hold for any input, on inputs drawn from fixed seeds."""

import itertools
import random

import pytest
import torch

from tests.support.cases import (
    PER_TOKEN,
    assert_close,
    assert_identical,
    assert_right,
    dense,
    raw_case,
    rows,
    run,
)
from tilewright.bench.workloads import GATES

pytestmark = [pytest.mark.backends("kda"), pytest.mark.parametrize("seed", range(4)), pytest.mark.both_gates]


def draw_case(seed, sequences):
    """Lengths crowd around the borders of chunks and blocks."""
    rng = random.Random(seed)
    lengths = [max(16 * rng.choice([0, 1, 2, 4, 5, 8]) + rng.randint(-2, 2), 0) for _ in range(sequences)]
    lengths[0] += 33
    return raw_case(lengths, heads=rng.choice([1, 3]), gate=rng.choice(list(GATES)), seed=seed), rng


@pytest.mark.memcheck
def test_any_ragged_batch_matches_the_recurrence(backend, seed):
    case, _ = draw_case(seed, sequences=5)
    assert_right(case, run(case, backend))


def test_a_sequence_cut_anywhere_resumes_from_its_state(backend, seed):
    case, rng = draw_case(seed, sequences=1)
    tokens = case["q"].shape[1]
    state, outs = case["initial_state"], []
    for start, end in itertools.pairwise([0, *sorted(rng.choices(range(tokens + 1), k=3)), tokens]):
        out, state = run(rows(case, start, end, state), backend)
        outs.append(out)
    assert_right(case, (torch.cat(outs, dim=1), state))


def test_a_cut_between_chunks_changes_no_bit(kernels, seed):
    case, rng = draw_case(seed, sequences=1)
    tokens = case["q"].shape[1]
    step = 32 if kernels == "hopper" else 16
    cut = rng.randrange(step, tokens, step)
    head, state = run(rows(case, 0, cut, case["initial_state"]), kernels)
    tail, state = run(rows(case, cut, tokens, state), kernels)
    assert_identical((torch.cat([head, tail], dim=1), state), run(case, kernels))


def test_packing_changes_no_bit(backend, seed):
    case, _ = draw_case(seed, sequences=4)
    out, states = run(case, backend)
    for n, (start, end) in enumerate(itertools.pairwise(case["cu_seqlens"].tolist())):
        alone = run(rows(case, start, end, case["initial_state"][n : n + 1]), backend)
        assert_identical((out[:, start:end], states[n : n + 1]), alone)


@pytest.mark.memcheck
@pytest.mark.parametrize("batch", ["packed", "dense"])
def test_workspace_passes_change_no_bit(kernels, scratch_budget, batch, seed):
    case = (
        draw_case(seed, sequences=5)[0]
        if batch == "packed"
        else dense(raw_case([100 + 14 * seed] * 2, heads=1))
    )
    whole = run(case, kernels, return_intermediate_states=True)
    heads = case["v"].shape[2]
    scratch_budget(heads * (2 * 128 * 128 * 4 + (1 + seed) * 56_000))  # the carried states, and a few chunks
    assert_identical(run(case, kernels, return_intermediate_states=True), whole)


def test_the_results_are_linear_in_values_and_state(backend, seed):
    case, _ = draw_case(seed, sequences=2)
    scaled = case | {name: -4 * case[name] for name in ("v", "initial_state")}
    for got, want, head_axis in zip(run(scaled, backend), run(case, backend), (2, 1), strict=True):
        assert_close(got, -4 * want, 1e-6, head_axis)


def test_heads_sharded_over_ranks_give_the_same_bits(kernels, seed):
    """So tensor parallelism needs no communication."""
    case = raw_case([40 + seed, 20], heads=4, seed=seed)
    axes = dict.fromkeys(PER_TOKEN, 2) | {"initial_state": 1, "A_log": 0, "dt_bias": 0}
    shards = [
        case | {name: case[name].chunk(2, axis)[rank] for name, axis in axes.items()} for rank in (0, 1)
    ]
    outs, states = zip(*(run(shard, kernels) for shard in shards), strict=True)
    assert_identical((torch.cat(outs, dim=2), torch.cat(states, dim=1)), run(case, kernels))
