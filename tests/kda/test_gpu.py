"""What only a GPU can show: graphs, streams, launches and sizes."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.support.cases import (
    PER_TOKEN,
    assert_close,
    assert_identical,
    assert_right,
    boundaries,
    decode,
    dense,
    raw_case,
    rows,
    run,
)
from tilewright.bench.workloads import GATES
from tilewright.kda.reference import recurrent_kda
from tilewright.runtime.cache import clear_caches

pytestmark = [pytest.mark.backends("kda"), pytest.mark.gpu, pytest.mark.both_gates]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gate", GATES)
def test_a_model_sized_batch_is_right(kernels, gate, dtype):
    case = raw_case([1500, 548], heads=32, gate=gate, dtype=dtype)
    assert_right(case, run(case, kernels))


def test_a_call_never_synchronises(kernels):
    case = raw_case([100, 30])
    on_host, want = case["cu_seqlens"].cpu(), run(case, kernels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        plain = run(case, kernels)
        decode(case, "auto")
        with_history = run(case, kernels, return_intermediate_states=True, cu_seqlens_cpu=on_host)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical((*plain, *with_history[:2]), want * 2)


def test_a_graph_replays_with_other_boundaries(kernels):
    case = raw_case([100, 100, 100])
    run(case, kernels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(case, kernels)
    for values in [(0, 1, 299, 300), (0, 0, 130, 130), (0, 0, 0, 0), (0, 64, 128, 300)]:
        case["cu_seqlens"].copy_(boundaries(*values))
        graph.replay()
        assert_right(case, results)


@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_a_served_graph_replays_with_other_requests(kernels, kind):
    """Other boundaries and slots, empty sequences, padded tokens, and gates longer than q."""
    case = raw_case([100, 100, 120])
    case |= {name: case[name][:, :300] for name in "qkv"}
    pool, snapshots = torch.randn(5, 2, 128, 128, device="cuda"), torch.zeros_like(case["initial_state"])
    indices, resumes, offsets = boundaries(-1, -1, -1), boundaries(1, 1, 1).bool(), boundaries(0, 0, 0)

    def serve(pool, snapshots):
        request = case | {"initial_state": pool, "state_indices": indices, "has_initial_state": resumes}
        if kind == "decode":
            return decode(request, "auto")[0]
        return run(request, kernels, snapshot_offsets=offsets, snapshot_states=snapshots)[0]

    serve(pool, snapshots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = serve(pool, snapshots)
    for request in [
        ((0, 1, 299, 300), (4, 0, 2), (1, 0, 1), (-1, 64, 0)),
        ((0, 130, 130, 130), (1, -1, -1), (1, 1, 1), (128, -1, -1)),
        ((0, 40, 90, 170), (3, -1, 1), (0, 1, 1), (32, -1, 80)),
    ]:
        for buffer, values in zip((case["cu_seqlens"], indices, resumes, offsets), request, strict=True):
            buffer.copy_(boundaries(*values))
        eager_buffers = pool.clone(), snapshots.clone()
        want = serve(*eager_buffers)
        graph.replay()
        assert_identical((out, pool, snapshots), (want, *eager_buffers))
        assert not out[:, request[0][-1] :].any()


def test_the_first_call_on_a_cold_cache_updates_a_pool_once(kernels, tmp_path, monkeypatch):
    from tilewright.runtime import binaries

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binaries, "_binaries", {})
    clear_caches()
    case = raw_case([50], gate="bounded_slow")
    pool = case["initial_state"].clone()
    out, _ = run(case | {"initial_state": pool}, kernels, state_indices=boundaries(0))
    assert_right(case, (out, pool))


def test_decode_of_1024_requests_with_64_heads():
    case = dense(raw_case([1] * 1024, heads=64))
    out, state = decode(case, "triton")
    last = case | {name: case[name][-2:] for name in (*PER_TOKEN, "initial_state")}
    assert_right(last, (out[-2:], state[-2:]))


@pytest.mark.large
@pytest.mark.parametrize("call", [run, decode])
def test_a_pool_slot_past_two_to_the_31_elements_is_right(call):
    case = raw_case([20], heads=96, gate="bounded_slow")
    pool = torch.zeros(1367, 96, 128, 128, device="cuda")
    pool[1366] = case["initial_state"][0]
    out, _ = call(case | {"initial_state": pool}, "auto", state_indices=boundaries(1366).int())
    assert_right(case, (out, pool[1366:]))
    assert not pool[:1366].any()


def test_counting_intermediate_states_is_refused_in_a_graph():
    case = raw_case([100])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case["v"].neg_()
        with pytest.raises(RuntimeError, match="use_graph=True or cu_seqlens_cpu"):
            run(case, "auto", return_intermediate_states=True)


def test_two_threads_on_two_streams_get_what_they_get_alone(kernels):
    cases = [raw_case([900, 300], heads=8, seed=seed) for seed in (0, 1)]
    alone = [run(case, kernels) for case in cases]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [run(case, kernels) for _ in range(50)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results, want in zip(pool.map(work, cases), alone, strict=True):
            for got in results:
                assert_identical(got, want)


def test_launches_bypass_tritons_launcher_and_give_its_bits(kernels, monkeypatch):
    from tilewright.runtime import cuda

    def results_with(program):
        monkeypatch.setattr(cuda, "Program", program)
        clear_caches()
        cases = [raw_case([100, 30], seed=seed) for seed in (0, 1)]  # one plan, other addresses
        return [x for case in cases for x in (*run(case, kernels), *decode(case, "auto"))]

    linked, link = [], cuda.Program
    direct = results_with(lambda *args: linked.append(link(*args)) or linked[-1])
    assert len(linked) == (2 if torch.version.cuda else 0)
    assert_identical(direct, results_with(mock.Mock(side_effect=cuda.UnsupportedLaunch("a test says so"))))
    clear_caches()


def test_a_new_length_batch_or_head_count_compiles_nothing(kernels, scratch_budget):
    from tilewright.runtime import binaries

    run(raw_case([100, 30]), kernels)
    compiled = len(binaries._binaries)
    scratch_budget(1 << 20)
    for lengths, heads in [([1], 1), ([16], 2), ([4096], 3), ([5] * 16, 16)]:
        run(raw_case(lengths, heads), kernels)
    case = raw_case([0, 100])
    run(case | {name: case[name][1:] for name in ("cu_seqlens", "initial_state")}, kernels)  # misaligned
    assert len(binaries._binaries) == compiled


def test_more_sequences_than_a_grid_axis_holds(kernels):
    case = raw_case([1] * 70_000, heads=1)
    out, state = run(case, kernels)
    assert_right(rows(case, 69_999, 70_000, case["initial_state"][-1:]), (out[:, -1:], state[-1:]))


def long_case(tokens, heads, packed_qkv):
    """Its gates forget within a few tokens, so the reference needs only the last rows."""
    case = raw_case([16], heads, "bounded_fast") | {"cu_seqlens": boundaries(0, tokens)}

    def normal(*shape):
        return torch.randn(1, tokens, *shape, device="cuda", dtype=torch.bfloat16)

    qkv = normal(3, heads, 128).unbind(2) if packed_qkv else [normal(heads, 128) for _ in range(3)]
    return case | dict(zip(PER_TOKEN, (*qkv, normal(*case["g"].shape[2:]), normal(heads)), strict=True))


@pytest.mark.large
@pytest.mark.parametrize(
    ("tokens", "heads", "packed_qkv"), [(175_000, 96, False), (58_400, 96, True), (10**6, 32, False)]
)
def test_past_two_to_the_31_elements_the_end_is_right_and_scratch_is_bounded(
    kernels, tokens, heads, packed_qkv
):
    case = long_case(tokens, heads, packed_qkv)
    torch.cuda.reset_peak_memory_stats()
    out, state = run(case, kernels)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1 << 30
    want_out, want_state = recurrent_kda(**rows(case, tokens - 300, tokens, None))
    assert_close(out[:, -200:], want_out[:, -200:], 5e-3, head_axis=2)
    assert_close(state, want_state, 5e-3, head_axis=1)


@pytest.mark.large
def test_a_slow_gate_remembers_across_a_million_tokens(kernels):
    """Only the last 200 tokens write, so until then the state is the initial one, decayed."""
    tokens, last = 10**6, 200
    case = long_case(tokens, 32, packed_qkv=False) | {"use_gate_in_kernel": False}
    case["g"].fill_(-(2**-20))
    case["beta"][:, :-last] = -torch.inf
    out, state = run(case, kernels)
    decayed = case["initial_state"] * torch.tensor(-(2**-20) * (tokens - last)).exp()
    assert_right(rows(case, tokens - last, tokens, decayed), (out[:, -last:], state))
