"""The SGLang plugin without SGLang: its calls of `extend`, rebuilt tensor for tensor.

`hosts/sglang/test_plugin.py` holds `sglang_call` to the arguments that the real layers pass.
"""

import itertools

import pytest
import torch

from tests.support.cases import DEVICE, TOLERANCE, assert_close, assert_identical, raw_case, rows
from tilewright.integrations.sglang import kernels
from tilewright.kda.reference import recurrent_kda

HEADS, SLOTS = 4, 8
LENGTHS = [1, 150, 64, 200]
"""A decode rides along with the prefills of its batch."""
SLOT_OF = [5, 2, 7, 1]
TRACKED = [-1, 2, -1, 1]
"""The chunks that precede each snapshot. A branch point can lie well before a sequence's last chunk."""
BUCKET, BUCKET_SEQUENCES = 512, 6
"""The tokens and sequences of a prefill graph."""


def model_case(model, lengths=LENGTHS, **options):
    return raw_case(lengths, HEADS, "softplus" if model == "kimi_linear" else "bounded_slow", **options)


def indices(values, size=0, padding=-1):
    return torch.tensor([*values, *[padding] * (size - len(values))], dtype=torch.int32, device=DEVICE)


def columns(x, tokens, start, width):
    """x's values, as they lie in a projection of `tokens` by `width` that is NaN elsewhere."""
    projection = x.new_full((tokens, width), torch.nan)
    view = projection[:, start : start + x[0, 0].numel()].unflatten(1, x.shape[2:]).unsqueeze(0)
    view[:, : x.shape[1]] = x
    return view


def make_pool(case, dtype=torch.float32, unified=False):
    """One layer of two. With unified memory a slot holds every layer's state, so the pitch is wider."""
    states = case["initial_state"]
    storage = states.new_full((2, SLOTS, *states.shape[1:]), 7, dtype=dtype)
    pool = storage.view(SLOTS, 2, *states.shape[1:])[:, 1] if unified else storage[1]
    pool[SLOT_OF[: len(states)]] = states.to(dtype)
    return pool


def sglang_call(model, case, pool, tracked=None, graph=False):
    """The five tensors and the keywords with which a model's layer would ask `extend` for `case`."""
    heads, dim = case["q"].shape[2:]
    size, bounds = heads * dim, case["cu_seqlens"].tolist()
    tokens, sequences = (BUCKET, BUCKET_SEQUENCES) if graph else (bounds[-1], len(bounds) - 1)
    low_rank = {"g": (0, size), "beta": (3 * size, 3 * size + heads + 2 * dim)}
    places = {
        "kimi_linear": low_rank,
        "glm": low_rank,
        "kimi_k3": {"g": (0, size), "beta": (dim, dim + heads + -heads % 8)},
        # beta precedes g, so with fewer than 8 heads on a GPU, g's rows are not aligned to 16 bytes.
        "bailing": {"g": (3 * size + heads, 5 * size + heads), "beta": (3 * size, 5 * size + heads)},
    }[model]
    convolved = torch.cat([case[name] for name in "qkv"], dim=2)
    q, k, v = columns(convolved, tokens, 0, 3 * size).split(heads, dim=2)
    g, beta = (columns(case[name], tokens, *place) for name, place in places.items())
    keywords = {
        "ssm_states": pool,
        "cache_indices": indices(SLOT_OF[: len(bounds) - 1], sequences),
        "query_start_loc": indices(bounds, sequences + 1, padding=bounds[-1]),
        "A_log": torch.nn.Parameter(case["A_log"].view(1, 1, heads, 1)),
        "dt_bias": torch.nn.Parameter(case["dt_bias"].flatten()),
        "lower_bound": case["lower_bound"],
        "beta_is_raw": True,
        "extend_seq_lens_cpu": None if graph else [end - start for start, end in itertools.pairwise(bounds)],
        "is_spec_decode": False,
        "return_intermediate_states": tracked is not None and not graph,
        "track_state": None,
        "track_chunk_idx": None,
    }
    if tracked is not None and (graph or max(tracked) >= 0):
        keywords["track_state"] = pool.new_full((sequences, *pool.shape[1:]), 7, dtype=torch.float32)
        keywords["track_chunk_idx"] = indices(tracked, sequences)
    return (q, k, v, g, beta), keywords


def stock_extend(*tensors, **keywords):
    return "stock"


extend = kernels.take_over(stock_extend, kernels.kda_prefill)


def assert_served(case, out, keywords):
    """The output, the pool and the snapshots against the float64 recurrence, and that nothing else moved."""
    pool, tolerance = keywords["ssm_states"], TOLERANCE[torch.bfloat16]
    case = case | {"initial_state": case["initial_state"].to(pool.dtype)}
    bounds, slots = case["cu_seqlens"].tolist(), SLOT_OF[: len(case["initial_state"])]
    want_out, want_states = recurrent_kda(**case)
    assert out.dtype == case["v"].dtype
    assert out.is_contiguous()  # the gated norm views it as rows
    assert_close(out[:, : bounds[-1]], want_out, tolerance, head_axis=2)
    assert (out[:, bounds[-1] :] == 0).all()
    assert_close(pool[slots], want_states, tolerance, head_axis=1)
    assert (pool[[slot for slot in range(SLOTS) if slot not in slots]] == 7).all()

    tracked = keywords["track_chunk_idx"]
    for n, chunks in enumerate([] if tracked is None else tracked.tolist()):
        got = keywords["track_state"][n : n + 1]
        if chunks < 0:
            assert (got == 7).all()
        else:
            prefix = rows(case, bounds[n], bounds[n] + 64 * chunks, case["initial_state"][n : n + 1])
            assert_close(got, recurrent_kda(**prefix)[1], tolerance, head_axis=1)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_without_the_radix_cache_a_call_gives_a_bare_output_and_updates_the_pool(graph):
    case = model_case("kimi_linear")
    tensors, keywords = sglang_call("kimi_linear", case, make_pool(case), graph=graph)
    assert_served(case, extend(*tensors, **keywords), keywords)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("model", "pool_options"),
    [("kimi_k3", {}), ("glm", {}), ("bailing", {"dtype": torch.bfloat16, "unified": True})],
    ids=["kimi_k3", "glm", "bailing"],
)
def test_a_radix_snapshot_holds_the_state_after_its_chunks(model, pool_options, graph):
    case = model_case(model)
    tensors, keywords = sglang_call(model, case, make_pool(case, **pool_options), TRACKED, graph)
    result = extend(*tensors, **keywords)
    out, _ = (result, None) if graph else result
    assert_served(case, out, keywords)
    assert keywords["track_chunk_idx"][:4].tolist() == TRACKED  # the next layer reads them too


def test_a_batch_tracked_only_at_its_ends_has_no_snapshot_buffer_but_still_gets_a_pair():
    case = model_case("kimi_linear")
    tensors, keywords = sglang_call("kimi_linear", case, make_pool(case), tracked=[-1] * 4)
    out, _ = extend(*tensors, **keywords)
    assert_served(case, out, keywords)


def test_empty_sequences_that_pad_an_eager_batch_may_all_name_slot_zero():
    case = model_case("kimi_linear")
    tensors, keywords = sglang_call("kimi_linear", case, make_pool(case))
    keywords["cache_indices"] = indices(SLOT_OF, 6, padding=0)
    keywords["query_start_loc"] = indices(case["cu_seqlens"].tolist(), 7, padding=sum(LENGTHS))
    assert_served(case, extend(*tensors, **keywords), keywords)


@pytest.mark.parametrize(
    "option",
    [
        {"is_spec_decode": True},
        {"output_indices": 0},
        {"inplace_update": False},
        {"use_qk_l2norm_in_kernel": False},
    ],
    ids=str,
)
def test_a_drafts_call_or_one_that_scores_items_goes_to_the_stock_kernel(option):
    case = model_case("kimi_linear")
    tensors, keywords = sglang_call("kimi_linear", case, make_pool(case))
    assert extend(*tensors, **keywords | option) == "stock"
    assert torch.equal(keywords["ssm_states"], make_pool(case))


def test_a_call_compiles_without_a_break():
    case = model_case("kimi_k3")
    results = []
    for function in (extend, torch.compile(extend, fullgraph=True, backend="aot_eager")):
        tensors, keywords = sglang_call("kimi_k3", case, make_pool(case), TRACKED, graph=True)
        results.append((function(*tensors, **keywords), keywords["ssm_states"], keywords["track_state"]))
    assert_identical(*results)


@pytest.mark.gpu
def test_a_prefill_graph_replays_any_batch_that_fits_its_bucket():
    case = model_case("kimi_k3", [BUCKET])
    tensors, keywords = sglang_call("kimi_k3", case, make_pool(case), [-1], graph=True)
    extend(*tensors, **keywords)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = extend(*tensors, **keywords)

    for seed, (lengths, tracked) in enumerate([(LENGTHS, TRACKED), ([70, 3], [1, -1])], start=1):
        case = model_case("kimi_k3", lengths, seed=seed)
        new_tensors, new_keywords = sglang_call("kimi_k3", case, make_pool(case), tracked, graph=True)
        for old, new in zip(
            [*tensors, *keywords.values()], [*new_tensors, *new_keywords.values()], strict=True
        ):
            if isinstance(old, torch.Tensor):
                old.detach().copy_(new.detach())
        graph.replay()
        assert_served(case, out, keywords)
