"""The `hopper` backend's choice of schedules, its work tables and its composition of maps.

They are not Gluon, so a CPU runs them.
"""

import itertools
from typing import NamedTuple

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.cases import DEVICE, boundaries

triton = pytest.importorskip("triton")

import triton.language as tl

from tilewright.kda import trial
from tilewright.kda.dispatch import PER_HEAD_PREFILL, PREFILL, describe
from tilewright.kda.prefill.hopper import compose, plan, sync_flags, work_table
from tilewright.kda.prefill.hopper.costs import ANY_LENGTH, Range
from tilewright.kda.prefill.hopper.launch import COMPOSE, list_launches
from tilewright.kda.prefill.hopper.work_table import Phase
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.runtime.device import Device, default_device
from tilewright.runtime.kernel import Launch
from tilewright.runtime.program import link
from tilewright.runtime.tensors import Buffer, cdiv

CHUNK, HEADS = 32, 3
LENGTHS = st.sampled_from([0, 1, 31, 32, 33]) | st.integers(0, 700)
HANDED_IN, HANDED_ON, PRESENT = (
    x.value for x in (work_table.HANDED_IN, work_table.HANDED_ON, work_table.PRESENT)
)
WORDS = ("HEAD", "START", "ROWS", "SEQUENCE", "FOLLOWING", "FLAGS")


class Schedule(NamedTuple):
    workers: work_table.Workers
    entries: list
    """Each worker's entries, as dicts."""

    def sequences(self):
        return {x["SEQUENCE"] for worker in self.entries for x in worker if x["FLAGS"] & PRESENT}


def schedule(lengths, heads=HEADS, tokens=None, slots=None, out=None, group=None, **bounds):
    """Runs `kda_schedule` as an H100's plan would. Returns the on-chip schedule and the streamed one.

    With a `group` of value heads for each head of q and k, the gate is one for each head.
    """
    x = torch.empty(1, tokens or sum(lengths) or 1, heads, 128, dtype=torch.bfloat16, device="meta")
    tensors = dict.fromkeys("qkvg", x) | {"beta": x[..., 0]}
    if group:
        tensors |= dict.fromkeys("qk", x[:, :, : heads // group]) | {"g": x[..., 0]}
    vectors = {"cu_seqlens": boundaries(0, *itertools.accumulate(lengths))}
    if slots:
        vectors["state_indices"] = boundaries(*slots)
        tensors["initial_state"] = torch.empty(len(slots), heads, 128, 128, device="meta")
    tensors |= {name: x.to("meta") for name, x in vectors.items()}
    problem = describe(map(tensors.get, KdaInputs._fields), KdaOptions())
    choose = plan.bound_choices
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "bound_choices", lambda *call: choose(*call)._replace(**bounds))
        device = Device("H100", "sm_90", "3.6.0", multiprocessors=132)
        found = (PER_HEAD_PREFILL if group else PREFILL).select(problem, device, "hopper").plan
    kernel, programs, args = list_launches(problem, found)[0]
    scratch = torch.empty(found.scratch_bytes, dtype=torch.uint8, device=DEVICE)
    scratch[found.on_chip.sync_flags :] = 255
    spare = torch.empty(x.shape, dtype=x.dtype, device=DEVICE)
    inputs = [vectors.get(name, spare) for name in KdaInputs._fields]
    launch = Launch(kernel, programs, (*args[:-1], tl.constexpr(False)))
    link([launch], default_device())([*inputs, spare if out is None else out, None, None, None, scratch])
    return [read_table(scratch, layout) for layout in (found.on_chip, found.streamed)]


def read_table(scratch, layout):
    words = scratch[layout.sync_flags : layout.marks].view(torch.int32)
    assert not words[: layout.words].any()
    chosen, *entries = words[(layout.work_table - layout.sync_flags) // 4 - plan.ENTRY_WORDS :].split(
        plan.ENTRY_WORDS
    )
    workers = work_table.Workers(*(chosen[:8] * bool(layout.words)).tolist(), *[None] * 4)
    assert workers.entries <= len(entries)
    entries = [x.tolist() for x in entries[: workers.entries]]
    named = [{name: x[getattr(work_table, name).value] for name in WORDS} for x in entries]
    return Schedule(workers, [named[n :: workers.total] for n in range(workers.total)])


@triton.jit
def write_duties(chosen, out, closes):
    tables = work_table.Tables(0, 0, 0, 0, chosen + work_table.ENTRY_WORDS, chosen, chosen)
    workers, drawn = work_table.load_workers(tables, closes != 0), tl.arange(0, 512)
    duty = work_table.duty_of(workers, drawn, closes)
    for n in tl.static_range(3):
        tl.store(out + 3 * drawn + n, duty[n], work_table.has_duty(workers, drawn, closes))


def duties(workers, closes):
    """The worker, phase and half of each CTA that has any, in the order in which they are drawn."""
    out = torch.full((512, 3), -1, dtype=torch.int32, device=DEVICE)
    write_duties[(1,)](boundaries(*workers[:8]).int(), out, closes)
    return [tuple(x) for x in out.tolist() if x[0] >= 0]


def chunks_taken(found):
    """Follows each worker through its segments, and checks every hand-over."""
    taken, offered = [], None
    for entries in found.entries:
        step, awaited, handed = 0, offered, None
        while step < len(entries):
            segment, following = entries[step], entries[step]["FOLLOWING"]
            if segment["FLAGS"] & PRESENT:
                chunks = entries[step : step + cdiv(segment["ROWS"], CHUNK)]
                assert step + len(chunks) <= following
                taken += [(x["HEAD"], x["START"]) for x in chunks]
                if segment["FLAGS"] & HANDED_IN:
                    assert awaited == (segment["HEAD"], segment["SEQUENCE"], segment["START"])
                    awaited = None
                if segment["FLAGS"] & HANDED_ON:
                    assert step == 0
                    handed = segment["HEAD"], segment["SEQUENCE"], segment["START"] + segment["ROWS"]
            step = following
        assert awaited is None
        offered = handed
    return taken


@pytest.mark.sample
@settings(max_examples=25)
@given(
    lengths=st.lists(LENGTHS, min_size=1, max_size=6),
    workers=st.integers(1, 24),
    cutoff=st.sampled_from([0, 1, 4, ANY_LENGTH]),
)
@example(lengths=[700, 0, 1, 33], workers=20, cutoff=0)
@example(lengths=[200, 0, 1, 33, 190], workers=7, cutoff=ANY_LENGTH)
def test_workers_take_every_chunk_once_and_hand_states_from_first_segment_to_last(lengths, workers, cutoff):
    on_chip, streamed = schedule(
        lengths, cutoff=Range(cutoff, cutoff), workers=Range(workers, workers), multiprocessors=workers + 1
    )
    spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
    starts = [start for span in spans for start in range(*span, CHUNK)]
    assert sorted(chunks_taken(on_chip) + chunks_taken(streamed)) == list(
        itertools.product(range(HEADS), starts)
    )
    short = {n for n, length in enumerate(lengths) if max(cdiv(length, CHUNK), 1) <= cutoff}
    assert (on_chip.sequences(), streamed.sequences()) == (short, set(range(len(lengths))) - short)


@pytest.mark.parametrize("place", [0, 5, 15])
@pytest.mark.parametrize("heads", [2, 12])
def test_a_long_prompt_has_the_schedule_that_it_would_have_alone_wherever_the_decodes_are(heads, place):
    on_chip, streamed = schedule([*[1] * place, 8000, *[1] * (15 - place)], heads)
    assert on_chip.sequences() == set(range(16)) - {place}
    assert streamed.workers == schedule([8000], heads)[1].workers
    assert (streamed.workers.halves, streamed.workers.split) == (1, heads == 2)


def test_the_same_shapes_get_other_schedules_for_other_lengths():
    on_chip, streamed = schedule([256] * 8, heads=32)
    assert (len(on_chip.sequences()), streamed.workers.total) == (8, 0)
    assert on_chip.workers.total > 120
    on_chip, streamed = schedule([2048, *[0] * 7], heads=32)
    assert streamed.sequences() == {0}
    assert 0 < streamed.workers.vacated < 132  # or nothing would be left to prepare


@settings(max_examples=12)
@given(lengths=st.lists(LENGTHS, min_size=1, max_size=4), units=st.integers(2, 24), split=st.integers(0, 1))
@example(lengths=[700, 0, 1, 33], units=20, split=1)
def test_with_a_gate_for_each_head_every_chunk_is_taken_once_by_ctas_that_fit(lengths, units, split):
    on_chip, streamed = schedule(lengths, group=HEADS, multiprocessors=units, split=Range(split, split))
    spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
    starts = [start for span in spans for start in range(*span, CHUNK)]
    assert sorted(chunks_taken(on_chip)) == list(itertools.product(range(HEADS), starts))
    assert not streamed.workers.total
    for closes in range(1 + on_chip.workers.split):
        assert len(duties(on_chip.workers, closes)) <= units


@pytest.mark.parametrize("group", [None, HEADS])
@pytest.mark.parametrize("lengths", [[700], [700, 0, 1, 33], [40, 900, 300]], ids=str)
def test_every_part_of_a_split_sequence_has_the_ctas_that_it_needs(lengths, group):
    forced = {
        "split": Range(1, 1),
        "workers": Range(12, 12),
        "cutoff": Range(*[ANY_LENGTH * bool(group)] * 2),
    }
    found = schedule(lengths, group=group, multiprocessors=48, **forced)[not group]
    opening, closing = duties(found.workers, 0), duties(found.workers, 1)
    assert closing == sorted(closing)  # so each waits only for one that runs
    for half in range(3 - found.workers.halves):
        for worker, entries in enumerate(found.entries):
            starts = {0, *(x["FOLLOWING"] for x in entries)} - {len(entries)}
            flags = [entries[n]["FLAGS"] for n in starts if entries[n]["FLAGS"] & PRESENT]
            assert (worker, Phase.OPEN, half) in opening
            assert (worker, Phase.MAP, half) in opening or HANDED_IN | HANDED_ON | PRESENT not in flags
            assert (worker, Phase.CLOSE, half) in closing or not any(x & HANDED_IN for x in flags)


@pytest.mark.parametrize(
    ("heads", "lengths", "halves", "split"), [(32, [256] * 8, 2, 0), (32, [2048], 1, 0), (2, [8192], 1, 1)]
)
def test_with_a_gate_for_each_head_fewer_heads_get_more_ctas_each(heads, lengths, halves, split):
    workers = schedule(lengths, heads, group=2)[0].workers
    assert (workers.halves, workers.split) == (halves, split)


@pytest.mark.parametrize(("heads", "vacated"), [(32, 64), (64, 0), (4, 0)])
def test_with_a_gate_for_each_head_only_enough_spare_multiprocessors_prepare_beside_the_scan(heads, vacated):
    assert schedule([4096], heads, group=2)[0].workers.vacated == vacated


def test_the_trial_runs_both_schedules():
    assert all(x.workers.total for x in schedule(trial.LENGTHS, trial.HEADS))
    halves = [schedule(x, trial.HEADS, group=1)[0].workers.halves for x in (trial.LENGTHS, trial.LENGTHS[1:])]
    assert halves == [1, 2]


def test_padding_has_no_steps_and_its_output_is_cleared():
    out = torch.ones(1, 100, HEADS, 128, dtype=torch.bfloat16, device=DEVICE)
    on_chip, streamed = schedule([10, 35, 20, 1], tokens=100, slots=[0, -1, 2, 9], out=out)
    assert on_chip.sequences() | streamed.sequences() == {0, 2}
    assert out[0].mean((1, 2)).tolist() == [1] * 10 + [0] * 35 + [1] * 20 + [0] * 35


@pytest.mark.parametrize("chains_at_once", [1, 3])
def test_composing_passes_a_state_along_the_workers_of_its_sequence_until_one_overshoots(chains_at_once):
    spanned, overshot, composed = [0, 1, 1, 0, 0, 1, 1, 1, 0], [1, 0, 0, 0, 0, 0, 1, 0, 0], [1, 2, 5]
    words = torch.zeros(plan.SYNC_WORDS + plan.ENTRY_WORDS, dtype=torch.int32, device=DEVICE)
    words[sync_flags.SPANNED.value :][:9], words[sync_flags.OVERSHOT.value :][:9] = (
        boundaries(*spanned),
        boundaries(*overshot),
    )
    words[plan.SYNC_WORDS :][:8] = boundaries(9, 1, 9, 1, 1, 1, 0, 9)
    handed = torch.randn(9, 2, 128, 128, device=DEVICE) / 11
    want = handed.double()
    for worker in composed:
        want[worker, 0] += want[worker - 1, 0] @ want[worker, 1]
    flags, table = Buffer(1, torch.int32), Buffer(1, torch.int32, offset=4 * len(words))
    tables = work_table.Tables(
        heads=1, tokens=1, capacity=1, words=1, work_table=table, sync_flags=flags, marks=flags
    )
    launch = COMPOSE(chains_at_once * compose.PARTS.value, Buffer(0, torch.float32), tables, PDL=False)
    link([launch], default_device())([handed, (words := torch.cat([words, words])).view(torch.uint8)])
    assert words[sync_flags.STATE_READY.value :][:18:2].tolist() == [1, 1, 1, 1, 1, 1, 0, 0, 1]
    torch.testing.assert_close(handed, want.float(), atol=1e-5, rtol=0)
