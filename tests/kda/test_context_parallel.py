"""Context parallelism: gloo processes on loopback, whose results must be those of one process."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.kda.test_gradients import assert_gradients_close, cotangent, differentiate
from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
    boundaries,
    dense,
    per_head,
    prefill_of,
    raw_case,
    ready_case,
    run,
)
from tilewright.kda.reference import recurrent_kda

if DEVICE == "cuda":  # every rank runs the kernels, on the same GPU
    SIZES, TOLERANCE = {"dtype": torch.bfloat16, "heads": 8}, 1.5e-2
else:
    SIZES, TOLERANCE = {"dtype": torch.float64, "dims": (12, 20)}, 1e-12


def precise(case):
    """The parameters and the states too, so that their gradients are not rounded to float32."""
    if DEVICE == "cuda":
        return case
    return {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in case.items()
    }


def ragged():
    """Its ranks' parts hold a whole sequence, segments of two, or nothing of one."""
    case = raw_case([150, 0, 40], gate="bounded_slow", **SIZES)
    return precise(case | {name: case[name][:, :, :1] for name in "qk"})


def steep():
    case = dense(raw_case([190, 190], **SIZES))
    return precise(case | {"initial_state": case["initial_state"].mT, "state_v_first": False})


def stateless():
    return precise(dense(ready_case([190], gate="bounded_slow", **SIZES)) | {"initial_state": None})


def gated_per_head():
    case = per_head(raw_case([150, 0, 40], gate="bounded_slow", **SIZES))
    return precise(case | {name: case[name][:, :, :1] for name in "qk"})


CUTS = {1: [0, 190], 2: [0, 77, 190], 4: [0, 70, 70, 153, 190]}


def run_part(group, make_case, final, compiled=False):
    """A rank's results and gradients. Its share of the final states' gradient is an equal one."""
    case, rank, size = make_case(), dist.get_rank(group), dist.get_world_size(group)
    start, end = CUTS[size][rank : rank + 2]
    part = case | {name: case[name][:, start:end] for name in PER_TOKEN}
    if case["cu_seqlens"] is not None:
        part["cu_seqlens"] = case["cu_seqlens"].clamp(start, end) - start

    def layer(part):
        return prefill_of(part)(**part, output_final_state=final, process_group=group)

    out, state = layer(part)
    cotangents = [cotangent(case["v"])[:, start:end], *([cotangent(state) / size] if final else [])]
    if compiled:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    found = (
        differentiate(layer, part, cotangents=cotangents) | {"out": out} | ({"state": state} if final else {})
    )
    return {name: x.double().cpu().numpy() for name, x in found.items()}


def assert_parts_make_the_whole(parts, case, final):
    parts = [{name: torch.from_numpy(x).to(DEVICE) for name, x in part.items()} for part in parts]
    out, state = recurrent_kda(**case)
    want = differentiate(lambda case: recurrent_kda(**case)[: 1 + final], case, torch.float64) | {"out": out}
    got = {name: [part[name] for part in parts] for name in want}
    got = {name: torch.cat(x, 1) if name in (*PER_TOKEN, "out") else sum(x) for name, x in got.items()}
    if final:
        assert all(torch.equal(a["state"], b["state"]) for a, b in itertools.pairwise(parts))
        got["state"], want["state"] = parts[0]["state"], state
    assert_gradients_close(got, want, TOLERANCE)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("make_case", "final"), [(ragged, True), (steep, True), (stateless, False), (gated_per_head, True)]
)
def test_ranks_give_the_results_and_gradients_of_the_whole(on_ranks, size, make_case, final):
    assert_parts_make_the_whole(on_ranks(size, run_part, make_case, final), make_case(), final)


def test_a_compiled_call_on_two_ranks_is_right(on_ranks):
    assert_parts_make_the_whole(on_ranks(2, run_part, steep, True, True), steep(), True)


def count_sent(group, final):
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        run_part(group, steep, final)
    return [call.args[1].numel() for call in all_gather.call_args_list[1:]]


@pytest.mark.parametrize("final", [False, True])
def test_ranks_exchange_only_the_maps_of_their_states(on_ranks, final):
    sequences, heads, key_dim, value_dim = steep()["initial_state"].shape
    rows = sequences * heads * key_dim
    assert (
        on_ranks(2, count_sent, final) == [[rows * (key_dim + value_dim), rows * value_dim * (1 + final)]] * 2
    )


def call_with(group, option):
    case = raw_case([20])
    values = {"state_indices": boundaries(0), "out": case["v"], "return_intermediate_states": True}
    run(case, "auto", process_group=group, **{option: values[option]})


@pytest.mark.parametrize("option", ["state_indices", "out", "return_intermediate_states"])
def test_what_cannot_be_split_is_refused_by_name(on_ranks, option):
    with pytest.raises(ValueError, match=f"process_group does not go with {option}"):
        on_ranks(1, call_with, option)


def test_what_is_no_process_group_is_refused():
    with pytest.raises(TypeError, match="process_group must be a ProcessGroup"):
        run(raw_case([20]), "auto", process_group=[0, 1])
