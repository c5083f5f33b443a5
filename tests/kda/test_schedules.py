"""The `hopper` backend is right under any schedule, and its CTAs never wait for ever."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.cases import (
    assert_close,
    assert_identical,
    assert_right,
    boundaries,
    dense,
    oracle,
    raw_case,
    ready_case,
    rows,
    run,
)
from tilewright.bench.workloads import GATES
from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.costs import ANY_LENGTH, Bounds, Range
from tilewright.runtime.cache import clear_caches

pytestmark = [pytest.mark.hopper, pytest.mark.both_gates]

LENGTHS = [333, 0, 1, 64, 190]
WHOLE = {
    "one worker": {"workers": 1},
    "a worker a head": {"workers": 3, "halves": 1},
    "handed on": {"workers": 7},
    "handed on in halves": {"workers": 20, "halves": 1},
    "one worker on the chip": {"cutoff": ANY_LENGTH, "multiprocessors": 1},
    "handed on on the chip": {"cutoff": ANY_LENGTH, "multiprocessors": 7},
    "short ones on the chip": {"cutoff": 2, "workers": 4},
}
SPLIT = {"in few parts": {"workers": 7}, "in single chunks": {"workers": 66, "halves": 1}}
CASES = {
    "bounded": lambda: raw_case(LENGTHS, heads=3, gate="bounded_slow"),
    "softplus": lambda: raw_case(LENGTHS, heads=3),
    "ready, in float16": lambda: ready_case(LENGTHS, heads=3, dtype=torch.float16),
    "overshooting": lambda: raw_case(LENGTHS, heads=3, gate="bounded_slow") | {"allow_neg_eigval": True},
}


@pytest.fixture
def force(monkeypatch):
    """Leaves the device no choice. The ring is short, so that a small input goes round it.

    With a gate for each head all work is on the chip, and the workers follow from the multiprocessors.
    """

    def force(cutoff=0, workers=1, halves=2, split=False, multiprocessors=None):
        choices = {"cutoff": cutoff, "workers": workers, "halves": halves, "split": int(split)}
        ranges = {name: Range(x, x) for name, x in choices.items()}

        def bound(problem, width, units):
            if problem.per_head:
                units = max(multiprocessors or workers * (1 + split) * (3 - halves), 2)
                ranges["cutoff"] = Range(ANY_LENGTH, ANY_LENGTH)
                return Bounds(**ranges, longest_ring=2, multiprocessors=units)
            return Bounds(**ranges, longest_ring=2, multiprocessors=multiprocessors or units)

        monkeypatch.setattr(plan, "bound_choices", bound)
        clear_caches()

    yield force
    clear_caches()


def recorded(case):
    """Intermediate states and snapshots, both at and between the borders of chunks."""
    snapshots, offsets = torch.zeros_like(case["initial_state"]), boundaries(304, 0, -1, 64, 96)
    history = {"return_intermediate_states": True, "chunk_size": 48}
    return *run(case, "hopper", snapshot_offsets=offsets, snapshot_states=snapshots, **history), snapshots


@pytest.mark.parametrize("kind", CASES)
def test_a_schedule_that_splits_no_sequence_changes_no_bit(force, kind):
    case = CASES[kind]()
    want = recorded(case)
    assert_right(case, want)
    for choices in WHOLE.values():
        force(**choices)
        assert_identical(recorded(case), want)
        assert_identical(run(case, "hopper"), want[:2])


@pytest.mark.memcheck
@pytest.mark.parametrize("group", [2, 3, 9])
def test_heads_that_share_q_and_k_get_the_same_bits_whoever_prepares_them(force, group):
    case = raw_case(LENGTHS, heads=2 * group)
    case |= {name: case[name][:, :, :2] for name in "qk"}
    force(cutoff=ANY_LENGTH, multiprocessors=7)
    assert_right(case, want := run(case, "hopper"))
    force(workers=20, halves=1)
    assert_identical(run(case, "hopper"), want)


@pytest.mark.memcheck
@pytest.mark.parametrize("several_passes", [False, True])
def test_on_the_chip_a_ragged_batch_records_its_states_and_updates_its_pool(
    force, scratch_budget, several_passes
):
    case = raw_case(LENGTHS, heads=3, gate="bounded_slow")
    want = recorded(case)
    force(cutoff=ANY_LENGTH, multiprocessors=3)
    if several_passes:
        scratch_budget(2 * 132 * plan.STATE_BYTES + plan.TABLE_BUDGET + (1 << 20))
    assert_identical(recorded(case), want)
    assert_identical(
        (run(case, "hopper", state_indices=boundaries(*range(len(LENGTHS))))[0], case["initial_state"]),
        want[:2],
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("cutoff", [0, ANY_LENGTH])
@pytest.mark.parametrize("packed", [False, True])
def test_inputs_whose_tokens_are_contiguous_are_copied_pass_by_pass(force, scratch_budget, cutoff, packed):
    case = raw_case(LENGTHS, heads=3) if packed else dense(raw_case([150] * 3, heads=3))
    want = run(case, "hopper")
    force(cutoff=cutoff, workers=4)
    scratch_budget(2 * 132 * plan.STATE_BYTES + plan.TABLE_BUDGET + (1 << 20))
    strided = {name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in "qkv"}
    assert_identical(run(case | strided, "hopper"), want)


@pytest.mark.memcheck
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_ragged_batch_is_right(force, name, gate):
    case = raw_case(LENGTHS, heads=3, gate=gate)
    force(**SPLIT[name], split=True)
    assert_right(case, run(case, "hopper"))


@pytest.mark.parametrize("several_passes", [False, True])
def test_a_split_sequence_records_its_states_and_updates_its_pool(force, scratch_budget, several_passes):
    case = raw_case(LENGTHS, heads=3, gate="bounded_slow")
    history, want = recorded(case)[2], oracle(case)[1]
    force(workers=7, halves=1, split=True)
    if several_passes:
        scratch_budget(2 * 132 * plan.STATE_BYTES + plan.TABLE_BUDGET + (1 << 20))
    *_, split_history, snapshots = recorded(case)
    assert_close(split_history, history, 5e-3, head_axis=1)
    assert_close(snapshots[:1], oracle(rows(case, 0, 304, case["initial_state"][:1]))[1], 5e-3, head_axis=1)
    run(case, "hopper", state_indices=boundaries(*range(len(LENGTHS))))
    assert_close(case["initial_state"], want, 5e-3, head_axis=1)


def test_a_split_repeated_key_stays_stable(force):
    case = raw_case([1024], heads=1) | {"use_gate_in_kernel": False}
    case |= {"k": case["k"][:, :1].repeat(1, 1024, 1, 1), "g": case["g"] * 0, "beta": case["beta"] * 0 + 30}
    force(workers=16, halves=1, split=True)
    assert_right(case, run(case, "hopper"), 5e-2)


@pytest.mark.memcheck
def test_a_split_sequence_is_scanned_in_turn_from_the_first_part_that_overshoots(force):
    case = ready_case([1024], heads=1, gate="bounded_slow")
    force(workers=8, halves=1)
    whole = run(case, "hopper")
    force(workers=8, halves=1, split=True)
    split = run(case, "hopper")
    assert_right(case, split)
    assert not torch.equal(split[0], whole[0])  # so a ready beta is split

    case["beta"][:, 600:] *= 2
    late = run(case, "hopper")
    assert_right(case, late)
    assert torch.equal(late[0][:, :576], split[0][:, :576])

    case["beta"][:, :600] *= 2
    everywhere = run(case, "hopper")
    force(workers=8, halves=1)
    assert_identical(everywhere, run(case, "hopper"))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "choices",
    [
        {"workers": 7},
        {"workers": 7, "halves": 1},
        {"workers": 7, "split": True},
        {"cutoff": ANY_LENGTH, "multiprocessors": 7},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "values", [(0, 500, 100, 588), (588, 300, 100, 0), (-9, 10**9, 40, 40), (70, 70, 300, 90)]
)
def test_wild_boundaries_cause_no_hang(force, choices, values):
    case = raw_case([200, 200, 188], heads=3)
    force(**choices)
    want = run(case, "hopper")
    run(case | {"cu_seqlens": boundaries(*values)}, "hopper")
    assert_identical(run(case, "hopper"), want)


@pytest.mark.gpu
def test_with_batch_invariant_a_long_sequence_has_the_same_bits_in_any_batch():
    case = raw_case([8192, *[300] * 7], heads=2, gate="bounded_slow")
    alone = rows(case, 0, 8192, case["initial_state"][:1])
    out, states = run(case, "hopper", batch_invariant=True)
    assert_identical((out[:, :8192], states[:1]), run(alone, "hopper", batch_invariant=True))
    split_out, split_state = run(alone, "hopper")
    assert not torch.equal(split_state, states[:1])  # or this would test nothing
    assert_close(split_out, out[:, :8192], 5e-3, head_axis=2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "lengths"), [(96, [1300, 547, 201]), (12, [4096]), (4, [8192]), (12, [1] * 30 + [4000])]
)
def test_a_thousand_calls_beside_other_kernels_give_the_same_bits(heads, lengths):
    """The products fill the chip, so preparation and the scan get it in any order and in any share."""
    case, square = raw_case(lengths, heads, "bounded_slow"), torch.randn(2048, 2048, device="cuda").bfloat16()
    want, other, differences = run(case, "hopper"), torch.cuda.Stream(), 0
    for n in range(1000):
        with torch.cuda.stream(other):
            for _ in range(n % 8):
                square @ square
        for got, first in zip(run(case, "hopper"), want, strict=True):
            differences += (got.view(torch.int16) != first.view(torch.int16)).any()
    assert differences == 0


@pytest.mark.gpu
def test_it_needs_no_two_kernels_to_run_at_once():
    """As under a debugger or a profiler."""
    script = (
        "from tests.support.cases import *\n"
        "case = raw_case([2000, 900], heads=32)\n"
        "assert_close(run(case, 'hopper')[0], run(case, 'triton')[0], 8e-3, head_axis=2)"
    )
    environment = os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=environment,
        check=True,
        timeout=300,
    )
