"""`tw.moe` against float64, on every backend, for every routing that a router or a host can make."""

import pytest
import torch

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.experts import FORMATS, assert_right, moe_case, oracle, routed, with_counts
from tilewright.bench.moe.workloads import gpt_oss

pytestmark = [pytest.mark.backends("moe"), pytest.mark.sample]
ON_GPU = DEVICE == "cuda"
FEW, MANY = 3, 600 if ON_GPU else 20
BATCHES = [FEW, 40, 300, MANY] if ON_GPU else [FEW, MANY]
"""Tokens. On Hopper each of these takes other kernels."""


def check(case, backend):
    assert_right(case, tw.moe(**case, backend=backend))


@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(backend, format, tokens):
    check(moe_case(routed(tokens, 2, 0, 3), 3, (384, 640) if ON_GPU else (128, 128), format), backend)


@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("interleaved", [False, True])
def test_sizes_that_fill_no_tile_with_another_activation(backend, interleaved, tokens):
    case = moe_case(routed(tokens, 3, -1, 4), 3, (160, 96), biased=interleaved)
    check(case | {"activation": gpt_oss, "interleaved": interleaved}, backend)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_every_height_of_a_tile(backend):
    counts = [1, 0, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 160, 161, 192, 193, 256, 257, 321, 0, 600]
    check(
        moe_case(with_counts(counts), len(counts), (160, 96), biased=False) | {"activation": gpt_oss}, backend
    )


ROUTINGS = {
    "empty experts": lambda tokens: routed(tokens, 2, 0, 2) * 4,
    "all on one expert": lambda tokens: torch.full((tokens, 2), 3),
    "an expert named twice": lambda tokens: routed(tokens, 1, 0, 5).repeat(1, 2),
    "other ranks' ids": lambda tokens: routed(tokens, 2, -3, 9),
    "ids that wrap in 32 bits": lambda tokens: routed(tokens, 2, 0, 5) + torch.tensor([0, 1 << 32]),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", BATCHES)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(backend, routing, tokens):
    check(moe_case(ROUTINGS[routing](tokens), 5, (64, 32)), backend)


def test_another_ranks_pairs_add_nothing_whatever_their_weights(backend):
    case = moe_case([[7, -1], [5, 1], [2**31 - 1, -(2**31)]], 5, (64, 32))
    case["expert_weights"][case["expert_ids"] != 1] = torch.nan
    case["x"][0] = torch.nan
    got = tw.moe(**case | {"expert_ids": case["expert_ids"].int()}, backend=backend)
    assert not got[::2].any()
    case["x"][0] = 0
    assert_right(case, got)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "sizes"),
    [(0, 2, 3, (64, 32)), (2, 0, 3, (64, 32)), (2, 2, 0, (64, 32)), (2, 2, 3, (64, 0))],
)
def test_empty_calls(backend, tokens, top_k, experts, sizes):
    case = moe_case(routed(tokens, top_k, 0, 3), experts, sizes, "plain")
    got = tw.moe(**case, backend=backend)
    torch.testing.assert_close(got.double(), oracle(case), rtol=1e-2, atol=1e-2)


def test_more_experts_and_slots_than_a_kernel_reads_at_a_time(backend):
    experts, tokens = (300, 40) if ON_GPU else (260, 1)
    check(
        moe_case(routed(tokens, 17, experts - (experts if ON_GPU else 7), experts), experts, (32, 32)),
        backend,
    )


@pytest.mark.gpu
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(16, 16, 256), (17, 16, 129), (256, 1, 129), (21, 5, 257)]
)
def test_on_both_sides_of_the_sizes_at_which_the_gather_sorts(kernels, tokens, top_k, experts):
    check(moe_case(routed(tokens, top_k, -2, experts + 2), experts, (64, 32)), kernels)


@pytest.mark.parametrize("format", ["mxfp4", "plain", ("int8", "int4:32"), ("plain", "mxfp4")], ids=str)
def test_float16_and_two_formats(backend, format):
    check(moe_case(routed(MANY, 2, 0, 3), 3, (64, 64), format, torch.float16), backend)


def test_mxfp4_activations(backend):
    case = moe_case(routed(5, 2, 0, 3), 3, (64, 32))
    check(case | {"x": tw.quantize(case["x"], "mxfp4")}, backend)


def test_views_as_hosts_have_them(backend):
    """A rank's slice of the experts, a column range of the router's output, and x beside other columns."""
    case = moe_case(routed(FEW, 4, 0, 3), 6, (64, 32))
    case |= {name: case[name][1::2] for name in ("gate_up", "down", "gate_up_bias", "down_bias")}
    case |= {name: case[name][:, 1::2] for name in ("expert_ids", "expert_weights")}
    check(
        case | {"x": torch.cat([case["x"]] * 2, 1)[:, 64:], "expert_weights": case["expert_weights"].float()},
        backend,
    )


@pytest.mark.parametrize("choice", ["auto", "triton"])
def test_transposed_weights_of_odd_sizes(choice):
    case = moe_case(routed(5, 2, 0, 3), 3, (50, 21), "plain")
    check(case | {name: case[name].mT.contiguous().mT for name in ("gate_up", "down")}, choice)


def test_nan_stays_in_its_own_token_or_expert(backend):
    case = moe_case([[0], [0], [1], [2]], 3, (64, 32))
    want = tw.moe(**case, backend=backend)
    case["x"][0, 5], case["down"].scales[1, 7, 0] = torch.nan, 255
    got = tw.moe(**case, backend=backend)
    assert torch.equal(got[1::2], want[1::2])
    assert got[0].isnan().all()
    assert got[2].isnan().nonzero().tolist() == [[7]]


@pytest.mark.gpu
def test_one_graph_serves_any_routing_and_repeats_its_bits(kernels):
    case = moe_case(routed(700, 4, 0, 16), 16, (384, 256))
    tw.moe(**case, backend=kernels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = tw.moe(**case, backend=kernels)
    for ids in (routed(700, 4, 3, 4), routed(700, 4, -200, 16), routed(700, 4, 0, 16)):
        case["expert_ids"].copy_(ids)
        graph.replay()
        assert_right(case, got)
        assert all(torch.equal(tw.moe(**case, backend=kernels), got) for _ in range(10))
