"""What servers need: state pools, padding, snapshots and their own output buffers."""

import itertools

import pytest
import torch

from tests.support.backends import KERNELS, marked
from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
    assert_close,
    assert_identical,
    boundaries,
    decode,
    dense,
    oracle,
    raw_case,
    rows,
    run,
)

pytestmark = [pytest.mark.backends("kda"), pytest.mark.both_gates]


@pytest.fixture(
    params=[
        marked(backend, f"{kind}-{backend}")
        for kind, op in (("prefill", "kda"), ("decode", "portable"))
        for backend in (*KERNELS[op], "torch")
    ]
)
def call(request):
    """Either function on one backend."""
    kind, backend = request.param.split("-")
    return lambda case, **options: (run if kind == "prefill" else decode)(case, backend, **options)


def make_pool(slots, heads=2, dtype=torch.float32, gap=0):
    """With `gap` other elements between slots, as when a pool shares pages with other state."""
    size = heads * 128 * 128
    pages = 0.1 * torch.randn(slots, size + gap, generator=torch.Generator().manual_seed(1))
    pages = pages.to(DEVICE, dtype)
    return pages[:, :size].unflatten(1, (heads, 128, 128)), pages


@pytest.mark.parametrize("state_v_first", [True, False])
@pytest.mark.parametrize(
    ("dtype", "gap"), [(torch.float32, 0), (torch.float32, 3), (torch.bfloat16, 264)], ids=str
)
def test_a_pool_is_updated_in_place_as_a_gather_and_scatter_would(call, dtype, gap, state_v_first):
    case = raw_case([20, 3, 17], gate="bounded_slow") | {"state_v_first": state_v_first}
    (pool, pages), (want_pool, want_pages) = (make_pool(6, dtype=dtype, gap=gap) for _ in range(2))
    indices = boundaries(4, 0, 2).int()
    want_out, states = call(case | {"initial_state": want_pool[indices]})
    want_pool[indices] = states.to(dtype)

    out, state = call(case | {"initial_state": pool}, state_indices=indices)
    assert state is None
    assert_close(out, want_out, 1e-3, head_axis=2)
    assert_close(pages, want_pages, 1e-6 if dtype == torch.float32 else 5e-3, head_axis=0)
    assert torch.equal(pool[1::2], want_pool[1::2])


@pytest.mark.memcheck
@pytest.mark.parametrize("batch", ["packed", "dense"])
@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_a_padding_sequence_touches_no_slot_and_gives_zeros(call, batch, index):
    case = raw_case([18] * 3)
    for name in PER_TOKEN:
        case[name][:, 18:36] = torch.nan
    case = dense(case) if batch == "dense" else case
    pool = case["initial_state"].clone()
    want_out, want_states = call(case)
    out, _ = call(case | {"initial_state": pool}, state_indices=boundaries(0, index, 2))
    out, want_out = out.view(3, 18, 2, 128), want_out.view(3, 18, 2, 128)
    assert_identical(
        (out[::2], pool[::2], pool[1]), (want_out[::2], want_states[::2], case["initial_state"][1])
    )
    assert not out[1].any()


@pytest.mark.memcheck
def test_a_batch_may_be_all_padding(call):
    """So is a server's dummy run."""
    case = raw_case([18, 3])
    pool = case["initial_state"].clone()
    out, _ = call(case | {"initial_state": pool}, state_indices=boundaries(-1, -1))
    assert torch.equal(pool, case["initial_state"])
    assert not out.any()


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("lengths", [[9, 5, 0], [0, 0, 0]], ids=str)
def test_without_an_initial_state_a_sequence_starts_from_zero(call, lengths, pooled):
    case = raw_case(lengths)
    resumes = torch.tensor([True, False, False], device=DEVICE)
    want = call(case | {"initial_state": case["initial_state"] * resumes[:, None, None, None]})
    case["initial_state"][1:] = torch.nan
    indices = {"state_indices": boundaries(0, 1, 2)} if pooled else {}
    out, state = call(case, has_initial_state=resumes, **indices)
    assert_identical((out, case["initial_state"] if pooled else state), want)


def test_an_empty_sequence_that_names_a_live_slot_leaves_it_alone(call):
    case = raw_case([0, 20, 0])
    want = call(case)[1][1]
    call(case, state_indices=boundaries(1, 1, 1))
    assert torch.equal(case["initial_state"][1], want)


def plain(v):
    return torch.empty_like(v)


def strided(v):
    return v.new_empty(*v.shape[:3], 2 * v.shape[3] + 1)[..., 1::2]


@pytest.mark.parametrize(
    "target", [plain, strided, "v", "q", pytest.param("g", marks=pytest.mark.per_channel)]
)
def test_out_receives_the_output(call, target):
    case = raw_case([20, 3]) | {"cu_seqlens": boundaries(0, 17, 20)}
    want = call(case)
    buffer = case[target] if isinstance(target, str) else target(case["v"])
    out, state = call(case, out=buffer)
    assert out is buffer
    assert_identical((out, state), want)


def prefix_states(case, offsets):
    starts = case["cu_seqlens"].tolist()
    return torch.cat(
        [
            oracle(rows(case, start, start + offset, case["initial_state"][n : n + 1]))[1]
            for n, (start, offset) in enumerate(zip(starts, offsets, strict=False))
        ]
    )


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_snapshots_hold_the_state_after_their_offset(backend, dtype):
    lengths, offsets = zip((70, 0), (70, 48), (70, 64), (64, 64), (16, 16), (0, 0), strict=True)
    case = raw_case(list(lengths), gate="bounded_slow")
    want = prefix_states(case, offsets)
    snapshots, _ = make_pool(len(lengths), dtype=dtype, gap=8)
    pooled = {"state_indices": torch.arange(len(lengths), device=DEVICE)}
    run(case, backend, snapshot_offsets=boundaries(*offsets), snapshot_states=snapshots, **pooled)
    assert_close(snapshots, want, 5e-3, head_axis=0)


@pytest.mark.memcheck
def test_snapshots_go_to_their_own_slots_of_the_pool_and_nowhere_without_one(backend):
    lengths, offsets = [70, 64, 70, 64, 20], [48, 64, 32, 64, 7]
    case = raw_case(lengths, gate="bounded_slow")
    pool, _ = make_pool(9, gap=8)
    pool[:5] = case["initial_state"]
    want = pool.clone()
    want[:5], want[[7, 5]] = oracle(case)[1].float(), prefix_states(case, offsets[:2]).float()
    snapshots = {"snapshot_offsets": boundaries(*offsets), "snapshot_indices": boundaries(7, 5, -1, 9, -2)}
    pooled = {"initial_state": pool, "state_indices": boundaries(*range(5)), "snapshot_states": pool}
    run(case | pooled, backend, **snapshots)
    assert_close(pool, want, 5e-3, head_axis=0)
    assert torch.equal(pool[[6, 8]], want[[6, 8]])


@pytest.mark.memcheck
def test_a_dense_batch_takes_snapshots(backend):
    case, offsets = raw_case([50, 50], heads=1, gate="bounded_slow"), (16, 32)
    snapshots = torch.empty_like(case["initial_state"])
    run(dense(case), backend, snapshot_offsets=boundaries(*offsets), snapshot_states=snapshots)
    assert_close(snapshots, prefix_states(case, offsets), 5e-3, head_axis=0)


@pytest.mark.memcheck
@pytest.mark.parametrize("length", [40, 0])
def test_a_snapshot_that_cannot_be_taken_is_nan_and_a_negative_offset_takes_none(backend, length):
    offsets = boundaries(-1, -16, 8, 40, 48, 2**32 + 16)
    case = raw_case([length] * len(offsets), heads=1)
    snapshots = torch.full_like(case["initial_state"], 7)
    run(case, backend, snapshot_offsets=offsets, snapshot_states=snapshots)
    assert (snapshots[:2] == 7).all()
    assert snapshots[2:].isnan().all()


@pytest.mark.memcheck
def test_workspace_passes_change_no_bit_of_a_pool_or_its_snapshots(kernels, scratch_budget):
    case = raw_case([130, 70, 128, 40], heads=1)

    def serve(offsets):
        pool, snapshots = make_pool(5, heads=1)[0], torch.zeros_like(case["initial_state"])
        options = {"state_indices": boundaries(3, -1, 0, 4), "snapshot_offsets": boundaries(*offsets)}
        return (
            run(case | {"initial_state": pool}, kernels, snapshot_states=snapshots, **options)[0],
            pool,
            snapshots,
        )

    choices = [(64, 0, 128, 16), (112, -1, 64, 32)]
    whole = list(itertools.chain(*map(serve, choices)))
    scratch_budget(2 * 128 * 128 * 4 + 56_000)
    assert_identical(itertools.chain(*map(serve, choices)), whole)


def test_out_may_be_vs_memory_in_another_layout(backend):
    case = raw_case([100])
    want = run(case, backend)[0]
    memory = case["v"].movedim(1, -1).contiguous()
    assert torch.equal(run(case | {"v": memory.movedim(-1, 1)}, backend, out=memory.view_as(want))[0], want)
