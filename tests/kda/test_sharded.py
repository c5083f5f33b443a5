"""KDA on `DTensor`s, and the other tensors that a distributed program has."""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import tilewright as tw
from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
    assert_identical,
    boundaries,
    dense,
    per_head,
    raw_case,
    run,
)
from tests.support.products import normal
from tilewright.runtime.accuracy import relative_error

TOLERANCE = 1e-2 if DEVICE == "cuda" else 1e-5
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def share(x, mesh, axis):
    """Every rank has all of x, and keeps its own part."""
    whole = DTensor.from_local(x, mesh, [Replicate()])
    return whole if axis is None else whole.redistribute(mesh, [Shard(axis)])


def part(x, mesh, axis):
    return x.chunk(mesh.size(), axis)[mesh.get_local_rank()]


def heads_with_gradients(group, gated=dict):
    mesh, case = DeviceMesh.from_group(group, DEVICE), gated(raw_case([40, 9], heads=4, dtype=DTYPE))
    case["dt_bias"], case["A_log"] = case["dt_bias"].flatten(), case["A_log"].view(1, 1, -1, 1)
    axes = dict.fromkeys(PER_TOKEN, 2) | {"A_log": 2, "dt_bias": 0, "initial_state": 1}
    leaves = {name: share(case[name], mesh, axis).requires_grad_() for name, axis in axes.items()}
    got = run(case | leaves, "auto")
    want = run(case | {name: case[name].requires_grad_() for name in axes}, "auto")
    assert [x.placements for x in got] == [(Shard(2),), (Shard(1),)]
    for ours, whole, axis in zip(got, want, (2, 1), strict=True):
        assert relative_error(ours.to_local(), part(whole, mesh, axis)) <= TOLERANCE
    sum(x.to_local().square().sum() for x in got).backward()
    sum(x.square().sum() for x in want).backward()
    for name, axis in axes.items():
        assert relative_error(leaves[name].grad.to_local(), part(case[name].grad, mesh, axis)) <= TOLERANCE, (
            name
        )


def heads_that_each_have_one_gate(group):
    heads_with_gradients(group, per_head)


def pool_and_plain_parameters(group):
    mesh, case = DeviceMesh.from_group(group, DEVICE), raw_case([40, 9], heads=4, dtype=DTYPE)
    sharded = case | {name: share(case[name], mesh, 2) for name in PER_TOKEN}
    pool, slots = share(case["initial_state"].clone(), mesh, 1), boundaries(1, 0)
    with pytest.raises(TypeError, match="initial_state is written, so it must be a DTensor"):
        run(sharded, "auto", state_indices=slots)
    out, _ = run(sharded | {"initial_state": pool}, "auto", state_indices=slots)
    want, _ = run(case, "auto", state_indices=slots)
    assert relative_error(out.to_local(), part(want, mesh, 2)) <= TOLERANCE
    assert relative_error(pool.to_local(), part(case["initial_state"], mesh, 1)) <= TOLERANCE


def rows_sum_the_parameters_gradients(group):
    mesh, case = DeviceMesh.from_group(group, DEVICE), dense(raw_case([20, 20], dtype=DTYPE))
    leaf = case["dt_bias"].requires_grad_()
    [want] = torch.autograd.grad(run(case, "auto")[0].square().sum(), leaf)
    out, _ = run(case | {name: share(case[name], mesh, 0) for name in PER_TOKEN}, "auto")
    assert relative_error(*torch.autograd.grad(out.to_local().square().sum(), leaf), want) <= TOLERANCE


def strays_are_named(group):
    mesh, case = DeviceMesh.from_group(group, DEVICE), raw_case([40])
    run(case, "auto")
    with pytest.raises(TypeError, match="dt_bias is a DTensor beside plain tensors"):
        run(case | {"dt_bias": share(case["dt_bias"], mesh, None)}, "auto")
    with pytest.raises(TypeError, match="bias is a DTensor beside plain tensors"):
        tw.linear(normal(9, 64), normal(32, 64), share(normal(32), mesh, None))
    with pytest.raises(TypeError, match=r"q must be sharded over heads.*process_group"):
        run(case | {name: share(case[name], mesh, 1) for name in PER_TOKEN}, "auto")


def a_collectives_result_is_awaited(group):
    case = raw_case([40])
    pending = collectives.AsyncCollectiveTensor(case["dt_bias"])
    assert_identical(run(case | {"dt_bias": pending}, "auto"), run(case, "auto"))


@pytest.mark.parametrize(
    "check",
    [
        heads_with_gradients,
        heads_that_each_have_one_gate,
        pool_and_plain_parameters,
        rows_sum_the_parameters_gradients,
        strays_are_named,
        a_collectives_result_is_awaited,
    ],
)
def test_on_two_ranks(on_ranks, check):
    on_ranks(2, check)
