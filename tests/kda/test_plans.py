"""Plans are pure functions of a call and a device, so any GPU can be invented."""

import itertools

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tilewright.kda.common.workspace import SCRATCH_BUDGET, size_class
from tilewright.kda.dispatch import DECODE, PREFILL, describe
from tilewright.kda.prefill.hopper.plan import STATE_BYTES, TABLE_BUDGET
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.runtime.device import Device

H100 = Device("H100", "sm_90", "3.6.0", multiprocessors=132)
TOKENS, HEADS, SEQUENCES = st.integers(1, 10**6), st.integers(1, 128), st.integers(1, 4096)


def problem(tokens=100, heads=2, sequences=1, dim=128, dtype=torch.bfloat16, **options):
    x = torch.empty(1, tokens, heads, dim, dtype=dtype, device="meta")
    tensors = dict.fromkeys("qkvg", x) | {"beta": x[..., 0]}
    tensors["cu_seqlens"] = x.new_empty(sequences + 1, dtype=torch.int32)
    return describe(map(tensors.get, KdaInputs._fields), KdaOptions(**options))


@pytest.mark.parametrize(
    ("device", "call", "backend"),
    [
        (H100, {}, "hopper"),
        (H100, {"dtype": torch.float16}, "hopper"),
        (H100, {"dtype": torch.float32}, "triton"),
        (H100, {"dim": 64}, "triton"),
        (H100, {"recurrent": True}, "triton"),
        (H100, {"dim": 512}, "torch"),
        (H100, {"dtype": torch.float64}, "torch"),
        (Device("A100", "sm_80", "3.6.0"), {}, "ampere"),
        (Device("A100", "sm_80", "3.6.0"), {"dim": 64}, "triton"),
        (Device("RTX 5090", "sm_120", "3.9.0"), {}, "ampere"),
        (Device("B300", "sm_103", "3.9.0"), {}, "blackwell"),
        (Device("B200", "sm_100", "3.10.0"), {}, "blackwell"),
        (Device("MI300X", "gfx942", "3.9.0"), {}, "triton"),
        (Device("T4", "sm_75", "3.6.0"), {}, "torch"),
        (Device("H100", "sm_90", "3.5.1"), {}, "torch"),
        (Device("H100", "sm_90", None), {}, "torch"),
        (Device("CPU", "cpu", "3.6.0"), {}, "torch"),
    ],
)
def test_auto_chooses_the_fastest_backend_that_takes_the_call(device, call, backend):
    dispatcher = DECODE if "recurrent" in call else PREFILL
    assert dispatcher.select(problem(**call), device).backend.name == backend


@pytest.mark.parametrize("backend", ["hopper", "ampere", "triton"])
@given(tokens=TOKENS, heads=HEADS, sequences=SEQUENCES)
@example(tokens=1, heads=1, sequences=1)
@example(tokens=8192, heads=96, sequences=6)
@example(tokens=10**6, heads=32, sequences=1)
@example(tokens=10**8, heads=96, sequences=70_000)
def test_workspace_passes_cover_every_chunk_within_one_gib(backend, tokens, heads, sequences):
    plan = PREFILL.select(problem(tokens, heads, sequences), H100, backend).plan
    workspace, ranges = plan.workspace, plan.workspace.ranges()
    assert plan.scratch_bytes <= 1 << 30
    assert (ranges[0][0], ranges[-1][1]) == (0, workspace.chunks)
    assert all(earlier[1] == later[0] for earlier, later in itertools.pairwise(ranges))


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}, 1),
        ({"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}, 2),
        ({"use_qk_l2norm_in_kernel": True}, 2),
        ({"use_beta_sigmoid_in_kernel": True}, 2),
    ],
)
def test_the_solve_is_split_unless_beta_cannot_overshoot(options, parts):
    assert PREFILL.select(problem(**options), H100, "hopper").plan.solve_parts == parts


def hopper_plan(*shape, multiprocessors=132, **options):
    options |= {"use_qk_l2norm_in_kernel": True}
    device = Device("Hopper", "sm_90", "3.6.0", multiprocessors=multiprocessors)
    return PREFILL.select(problem(*shape, **options), device, "hopper").plan


def test_only_few_long_sequences_may_be_split_and_never_with_batch_invariant():
    assert hopper_plan(65536, 4).bounds.split.most
    assert not hopper_plan(65536, 4, batch_invariant=True).bounds.split.most
    assert not hopper_plan(65536, 4, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True).bounds.split.most
    assert not hopper_plan(512, 4).bounds.split.most
    assert not hopper_plan(8192, 32).bounds.split.most


@pytest.mark.parametrize(
    ("shape", "on_chip", "streamed"),
    [
        ((8192, 32, 1), False, True),
        ((8192, 128, 1), True, False),
        ((8192, 32, 8), True, True),
        ((64, 32, 8), True, False),
    ],
)
def test_a_schedule_that_cannot_win_is_not_launched(shape, on_chip, streamed):
    plan = hopper_plan(*shape)
    assert (plan.bounds.on_chip, plan.bounds.streamed) == (on_chip, streamed)
    assert (plan.workspace.operand_bytes > 0) == streamed


@given(
    tokens=TOKENS,
    heads=HEADS,
    sequences=SEQUENCES | st.integers(1, 10**6),
    multiprocessors=st.integers(2, 256),
)
@example(tokens=10**6, heads=1, sequences=10**6, multiprocessors=132)
def test_the_tables_keep_within_their_budget(tokens, heads, sequences, multiprocessors):
    plan = hopper_plan(
        tokens, heads, sequences, multiprocessors=multiprocessors, use_beta_sigmoid_in_kernel=True
    )
    assert plan.on_chip.sync_flags - plan.states_offset == 2 * STATE_BYTES * multiprocessors
    assert plan.scratch_bytes - plan.on_chip.sync_flags <= TABLE_BUDGET
    assert plan.scratch_bytes <= 1 << 30


def test_scratch_is_allocated_in_few_sizes_that_hold_it_and_keep_the_budget():
    assert {size_class(n << 20) for n in range(257, 321)} == {320 << 20}
    for needed in (0, 1, 5, 1000, 3 << 20, 900 << 20, SCRATCH_BUDGET):
        assert needed <= size_class(needed) <= min(1.25 * needed, SCRATCH_BUDGET)
