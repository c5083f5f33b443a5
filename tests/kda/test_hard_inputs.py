"""Each input here stands for a kind of fault that KDA kernels are prone to."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.backends import KERNELS
from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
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

pytestmark = [pytest.mark.backends("kda"), pytest.mark.both_gates]

SCALE = 128**-0.5
REPEATED_KEY_TOLERANCE = 5e-2
"""A repeated key makes the terms of every product cancel, which magnifies bf16's roundings."""


@pytest.mark.parametrize("gate", [-6.0, -2661.0, -6e5, -torch.inf])
def test_steep_gates_are_right(backend, gate):
    case = ready_case([64])
    case["g"].fill_(gate)
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("lower_bound", [0.0, -5.4, -5.5, -6.9, -100.0])
@pytest.mark.per_channel
def test_gates_at_their_bound_are_right(backend, lower_bound):
    """Down to -5.4 one anchor serves a tile. Every other channel hardly forgets, so all pairs matter."""
    case = raw_case([80], gate="bounded_slow") | {"lower_bound": lower_bound}
    case["g"][..., ::2], case["g"][..., 1::2] = 1e4, -10
    assert_right(case, run(case, backend))


def test_a_token_that_forgets_everything_reads_only_itself(backend):
    case = ready_case([64])
    case["g"].fill_(-2661)
    q, k, v, _, beta = (case[name].double() for name in PER_TOKEN)
    want = SCALE * beta[..., None] * (q * k).sum(-1, keepdim=True) * v
    assert_close(run(case, backend)[0], want, 5e-3, head_axis=2)


@pytest.mark.parametrize("position", [0, 7, 8, 15, 17])
def test_small_gates_survive_a_huge_one(backend, position):
    case = ready_case([48], heads=1)
    case["g"].fill_(-0.05)[:, position] = -1e30
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("resets", [1, 29])
def test_a_small_gate_after_hard_resets_keeps_its_digits(backend, resets):
    """One token writes and the rest only decay. So the last state, over the first, is that decay alone.

    KDA's channels differ, or all of a decayed key's would be rounded to bf16 in the same direction.
    """
    case = ready_case([64], heads=1)
    channels = torch.linspace(0.5, 1.5, 128, device=case["g"].device) if case["g"].ndim == 4 else 1
    case["g"].fill_(-3e-3).mul_(channels)[:, :resets] = -1e8
    case["beta"][:, resets:] = 0

    def log_decay_by(compute):
        first, last = (compute(rows(case, 0, end, None))[1] for end in (resets, 64))
        return ((last * first).sum() / first.square().sum()).log().item()

    assert log_decay_by(lambda part: run(part, backend)) == pytest.approx(log_decay_by(oracle), rel=1e-2)


def test_a_tiny_softplus_times_a_large_rate_still_decays(backend):
    """softplus(-17) is 4e-8, which `log(1 + exp(x))` rounds to 0."""
    case = raw_case([128], heads=1)
    case["g"].fill_(-17), case["dt_bias"].zero_(), case["A_log"].fill_(12), case["beta"].fill_(-8)
    assert_right(case, run(case, backend))


def test_a_slow_gate_decays_the_state(backend):
    """A state rounded to bf16 between chunks would never change."""
    case = ready_case([512], heads=1)
    case["g"].fill_(-5e-5), case["beta"].zero_()
    assert_right(case, run(case, backend))


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_the_fused_norm_takes_any_magnitude(backend, size):
    case = raw_case([70])
    case |= {name: case[name] * size for name in "qk"}
    assert_right(case, run(case, backend))


def test_zero_queries_and_keys_are_right(backend):
    case = raw_case([70], gate="bounded_slow")
    case["q"][:, ::3] = case["k"][:, ::5] = 0
    assert_right(case, run(case, backend))


def repeated_key(tokens, key, beta, dtype=torch.bfloat16):
    case = ready_case([tokens], heads=1, dtype=dtype) | {"initial_state": None}
    case["q"][:] = case["k"][:] = key
    return case | {
        "g": torch.zeros_like(case["g"]),
        "beta": torch.full_like(case["beta"], beta, dtype=torch.float32),
    }


def unit_key(kind):
    if kind == "one_hot":
        return F.one_hot(boundaries(0), 128)
    return F.normalize(torch.randn(128, generator=torch.Generator().manual_seed(0)), dim=0).to(DEVICE)


def test_a_repeated_key_recalls_the_latest_value(backend):
    case = repeated_key(256, unit_key("one_hot"), beta=1.0)
    assert_close(run(case, backend)[0], SCALE * case["v"], REPEATED_KEY_TOLERANCE, head_axis=2)


@pytest.mark.parametrize("kind", ["one_hot", "dense"])
def test_a_repeated_key_with_beta_near_two_stays_right(backend, kind):
    case = repeated_key(4096, unit_key(kind), beta=1.99)
    assert_right(case, run(case, backend), REPEATED_KEY_TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", [1.985, 1.991, 1.993])
@pytest.mark.parametrize("kind", ["one_hot", "dense"])
def test_the_tuned_backends_owe_that_to_no_lucky_rounding(kind, beta):
    case = repeated_key(2048, unit_key(kind), beta)
    for backend in set(KERNELS["kda"]) & (
        {"hopper"} if case["g"].ndim == 3 else {"hopper", "ampere", "blackwell"}
    ):
        assert_right(case, run(case, backend), REPEATED_KEY_TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_repeated_key_with_fused_negative_eigenvalues_stays_right(backend, dtype):
    case = repeated_key(1024, 3.3 * unit_key("dense"), beta=5.3, dtype=dtype)  # 2 sigmoid(5.3) is 1.99
    case |= dict.fromkeys(["use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"], True)
    assert_right(case, run(case, backend), REPEATED_KEY_TOLERANCE)


@pytest.mark.parametrize("cut", [1, 5, 8, 13, 16, 70])
def test_later_tokens_change_no_bit_of_earlier_outputs(backend, cut):
    case, other = raw_case([80]), raw_case([80], seed=1)
    changed = {name: torch.cat([case[name][:, :cut], 50 * other[name][:, cut:]], 1) for name in PER_TOKEN}
    assert torch.equal(run(case | changed, backend)[0][:, :cut], run(case, backend)[0][:, :cut])


def test_an_empty_sequence_passes_its_state_through(backend):
    case = raw_case([128, 0, 128])
    results = run(case, backend)
    assert torch.equal(results[1][1], case["initial_state"][1])
    assert_right(case, results)


@pytest.mark.parametrize("tokens", [0, 20])
def test_a_batch_of_empty_sequences_passes_its_states_through(backend, tokens):
    case = raw_case([tokens, 0]) | {"cu_seqlens": boundaries(0, 0, 0)}
    out, state = run(case, backend)
    assert_identical((out, state), (torch.zeros_like(case["v"]), case["initial_state"]))
    assert not run(case | {"initial_state": None}, backend)[1].any()


def test_no_sequences_give_empty_results(backend):
    case = dense(raw_case([5]))
    case |= {name: case[name][:0] for name in (*PER_TOKEN, "initial_state")}
    out, state, history = run(case, backend, return_intermediate_states=True)
    assert (out.shape, state.shape, history.shape) == ((0, 5, 2, 128), (0, 2, 128, 128), (0, 1, 2, 128, 128))


@pytest.mark.memcheck
@pytest.mark.parametrize(("start", "end"), [(0, 100), (30, 45)])
def test_padding_is_ignored_and_its_output_is_zero(backend, start, end):
    case = raw_case([160])
    padded = {name: torch.full_like(case[name], torch.nan) for name in PER_TOKEN}
    for name in PER_TOKEN:
        padded[name][:, start:end] = case[name][:, start:end]
    padded |= {name: padded[name][:, :128] for name in "qkv"}  # g and beta stay longer
    out, state = run(case | padded | {"cu_seqlens": boundaries(start, end)}, backend)
    assert_identical((out[:, start:end], state), run(rows(case, start, end, case["initial_state"]), backend))
    assert not out[:, :start].any()
    assert not out[:, end:].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_poison_in_one_sequence_changes_no_bit_of_the_others(backend, poison):
    case = raw_case([21, 30, 21])
    clean_out, clean_state = run(case, backend)
    for name in PER_TOKEN:
        case[name][:, 21:51] = poison
    case["initial_state"][1] = poison
    out, state = run(case, backend)
    assert_identical(
        (out[:, :21], out[:, 51:], state[::2]), (clean_out[:, :21], clean_out[:, 51:], clean_state[::2])
    )


@pytest.mark.parametrize("make", [raw_case, ready_case])
@pytest.mark.parametrize("name", PER_TOKEN)
def test_nan_in_an_input_shows_in_the_output(backend, name, make):
    case = make([40])
    case[name][0, 20, 1].view(-1)[0] = torch.nan
    out, state = run(case, backend)
    assert out[0, 20, 1].isnan().any()
    assert out[0, :, 0].isfinite().all()
    assert state[0, 1].isnan().any() == (name != "q")


def packed_qkv(case):
    buffer = torch.cat([case[name].flatten(2) for name in "qkv"], dim=2)
    return {name: x.unflatten(2, (-1, 128)) for name, x in zip("qkv", buffer.chunk(3, dim=2), strict=True)}


def channel_major(case):
    return {name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in PER_TOKEN}


def head_major(case):
    return {name: case[name].transpose(1, 2).contiguous().transpose(1, 2) for name in PER_TOKEN}


def misaligned(case):
    names = (*PER_TOKEN, "initial_state", "A_log", "dt_bias")
    return {name: F.pad(case[name].flatten(), (1, 0))[1:].view_as(case[name]) for name in names}


def sliced_in_time(case):
    return {name: torch.cat([case[name], case[name]], dim=1)[:, : case[name].shape[1]] for name in PER_TOKEN}


@pytest.mark.memcheck
@pytest.mark.parametrize("restride", [packed_qkv, channel_major, head_major, misaligned, sliced_in_time])
@pytest.mark.parametrize("batch", ["packed", "dense"])
def test_strided_inputs_are_right(backend, batch, restride):
    case = raw_case([67, 67]) if batch == "packed" else dense(raw_case([67, 67]))
    assert_right(case, run(case | restride(case), backend))


def test_broadcast_inputs_are_right(backend):
    case = dense(raw_case([20, 20]))
    case |= {name: case[name][:1].expand_as(case[name]) for name in ("k", "v", "initial_state")}
    case["g"] = case["g"][..., :1].expand_as(case["g"])
    assert_right(case, run(case, backend))


def test_a_call_repeats_bit_for_bit(backend):
    on_gpu = DEVICE == "cuda" and backend != "torch"
    case = raw_case([700, 300], heads=32) if on_gpu else raw_case([17], heads=1, dims=(16, 16))
    first = run(case, backend)
    for _ in range(100):
        assert_identical(run(case, backend), first)


def test_a_sequence_has_the_same_bits_alone_and_among_63_others(backend):
    case = raw_case([3] * 40 + [100] + [2] * 23, heads=1)
    out, state = run(case, backend, batch_invariant=True)
    alone = run(rows(case, 120, 220, case["initial_state"][40:41]), backend, batch_invariant=True)
    assert_identical((out[:, 120:220], state[40:41]), alone)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "values", [(0, 50, 10**6), (-70, 30, 90), (90, 20, 60), (2**40, -(2**40), 5)], ids=str
)
def test_wild_boundaries_stay_inside_the_buffers(kernels, values):
    """The results are undefined. compute-sanitizer runs this too."""
    case = raw_case([50, 40])
    want = run(case, kernels)
    assert run(case | {"cu_seqlens": boundaries(*values)}, kernels)[0].shape == want[0].shape
    assert_identical(run(case, kernels), want)
