"""KDA's gradients, against float64 autograd through the recurrence.

Triton's interpreter takes half a second for a chunk of one head, so on a CPU the cases are short.
"""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import (
    DEVICE,
    PER_TOKEN,
    assert_identical,
    boundaries,
    decode,
    dense,
    raw_case,
    ready_case,
    rows,
    run,
)
from tilewright.kda.backward import dispatch, workspace
from tilewright.kda.backward.hopper import plan as hopper
from tilewright.kda.backward.portable import plan
from tilewright.kda.backward.problem import DIFFERENTIABLE
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.kda.pytorch import plan as torch_plan
from tilewright.kda.reference import recurrent_kda
from tilewright.kda.trial import gradient_error
from tilewright.runtime import trial
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.cache import clear_caches

pytestmark = [pytest.mark.backends("backward"), pytest.mark.sample, pytest.mark.both_gates]

TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 1.5e-2, torch.float32: 1e-4}
REPEATED_KEY_TOLERANCE = {torch.bfloat16: 0.15, torch.float32: 1e-3}
"""With beta at 1.99, a rounding takes a hundred tokens to fade."""
if DEVICE == "cuda":  # with few heads, A_log's gradient can be small by chance, and its relative error large
    SMALL = {"dtype": torch.bfloat16, "heads": 8}
else:
    SMALL = {"dtype": torch.float32, "heads": 1, "dims": (24, 40)}


@pytest.fixture
def replanned(monkeypatch):
    """Sets a constant of a plan module."""
    clear_caches()
    yield monkeypatch.setattr
    clear_caches()


def cotangent(x):
    """Exact in every dtype."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
    return ((noise * 16).round() / 16).to(x)


def differentiate(function, case, dtype=None, cotangents=None):
    leaves = {name: case[name] for name in DIFFERENTIABLE if case.get(name) is not None}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    results = [x for x in function(case | leaves) if x is not None]
    found = torch.autograd.grad(results, list(leaves.values()), cotangents or [*map(cotangent, results)])
    return dict(zip(leaves, found, strict=True))


def gradients(case, backend, **options):
    return differentiate(functools.partial(run, backend=backend), case, **options)


def exact_gradients(case):
    return differentiate(lambda case: recurrent_kda(**case), case, torch.float64)


def assert_gradients_close(got, want, tolerance):
    assert {name: x.shape for name, x in got.items()} == {name: x.shape for name, x in want.items()}
    errors = {name: relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) <= tolerance, errors


def assert_gradients_right(case, backend):
    assert_gradients_close(gradients(case, backend), exact_gradients(case), TOLERANCE[case["q"].dtype])


@pytest.mark.parametrize("gate", ["softplus", "bounded_slow", "ready"])
def test_gradcheck_passes_in_float64(gate):
    options = {"heads": 2, "dtype": torch.float64, "dims": (3, 2)}
    case = (
        ready_case([70, 0, 3], **options) if gate == "ready" else raw_case([70, 0, 3], gate=gate, **options)
    )
    names = [name for name in DIFFERENTIABLE if name in case]

    def function(*tensors):
        return run(case | dict(zip(names, tensors, strict=True)), "auto")

    leaves = [case[name].double().requires_grad_() for name in names]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)


@pytest.mark.memcheck
def test_padded_rows_get_zero_whatever_they_hold_and_an_empty_sequence_passes_its_gradient_on(backend):
    case = raw_case([45, 1, 1], **SMALL) | {"cu_seqlens": boundaries(2, 37, 37, 42)}
    want = exact_gradients(case)
    for name in ("g", "beta"):  # as in a graph, longer than q
        case[name], want[name] = (torch.cat([x, x[:, :2] * 0], 1) for x in (case[name], want[name]))
    d_out = cotangent(case["v"])
    for x in (*(case[name] for name in PER_TOKEN), d_out):
        x[:, :2] = x[:, 42:] = torch.nan
    got = gradients(case, backend, cotangents=[d_out, cotangent(case["initial_state"])])
    assert_gradients_close(got, want, TOLERANCE[SMALL["dtype"]])
    assert not any(got[name][:, :2].any() or got[name][:, 42:].any() for name in PER_TOKEN)


@pytest.mark.memcheck
def test_a_dense_batch_with_grouped_heads_a_bounded_gate_and_a_pass_for_each_head(backend, replanned):
    replanned(workspace, "SCRATCH_BUDGET", 0), replanned(workspace, "FEWEST_HEADS", 1)
    case = dense(raw_case([20, 20], gate="bounded_slow", **SMALL | {"heads": 2 * SMALL["heads"]}))
    case |= {name: case[name][:, :, ::2] for name in "qk"} | {"allow_neg_eigval": True, "scale": -0.3}
    case |= {"initial_state": case["initial_state"].mT, "state_v_first": False}
    assert_gradients_right(case | {"A_log": case["A_log"].view(1, 1, -1, 1)}, backend)


def test_channels_can_be_taken_in_slices(backend, replanned):
    """As on a GPU. Otherwise the interpreter takes them all at once."""
    replanned(plan, "LARGEST_DIM", 16)
    assert_gradients_right(dense(raw_case([20], **SMALL)), backend)


@pytest.mark.memcheck
def test_ready_inputs_with_any_strides_and_betas_of_zero(backend):
    case = dense(ready_case([40], gate="bounded_slow", **SMALL)) | {"initial_state": None}
    case["beta"][:, ::3] = 0
    case["q"] = case["q"].movedim(1, -1).contiguous().movedim(-1, 1)
    case["k"] = torch.cat([case["k"]] * 3, dim=2).chunk(3, dim=2)[1]
    assert_gradients_right(case, backend)


def test_a_sequence_that_starts_from_zero_gives_its_initial_state_no_gradient(backend):
    case = raw_case([2, 2], **SMALL)
    zeroed = case["initial_state"] * boundaries(0, 1).view(2, 1, 1, 1)
    want = exact_gradients(case | {"initial_state": zeroed})
    want["initial_state"][0] = 0
    case["initial_state"][0] = torch.nan
    got = gradients(case | {"has_initial_state": boundaries(0, 1).bool()}, backend)
    assert_gradients_close(got, want, TOLERANCE[SMALL["dtype"]])


def test_a_steep_gate_gets_none_of_the_rounding_of_its_slow_neighbours(backend):
    """At a rate of 200, one token in four forgets everything and the others nearly nothing."""
    case = raw_case([40], **SMALL)
    case["A_log"].fill_(math.log(200)), case["dt_bias"].zero_(), case["g"].fill_(-9)
    case["g"][:, 3::4] = 13
    got = gradients(case, backend)
    assert_gradients_close(got, exact_gradients(case), TOLERANCE[SMALL["dtype"]])
    assert not got["g"][:, 3::4].any()


def test_a_gate_just_short_of_the_floor_gets_none_of_it_either(backend):
    """Its gradient is a millionth of its neighbours', so terms that had to cancel would swamp it."""
    case = ready_case([100 if DEVICE == "cuda" else 40], **SMALL)
    case["g"].fill_(-0.01)[:, 5::7] = -14
    got, want = (x["g"][:, 5::7] for x in (gradients(case, backend), exact_gradients(case)))
    assert relative_error(got, want) <= TOLERANCE[SMALL["dtype"]]


@pytest.mark.parametrize("beta", [0, 1e-6, 1e-4, -0.01])
def test_a_token_that_hardly_writes_gets_its_whole_gradient_of_beta(backend, beta):
    case = ready_case([40], gate="bounded_slow", **SMALL)
    case["beta"][:, 1::3] = beta
    got, want = (x["beta"][:, 1::3] for x in (gradients(case, backend), exact_gradients(case)))
    assert relative_error(got, want) <= TOLERANCE[SMALL["dtype"]]


def test_gates_of_minus_infinity_give_finite_gradients(backend):
    case = ready_case([9], gate="bounded_slow", **SMALL)
    case["g"][:, 4] = -torch.inf
    assert_gradients_right(case, backend)


@pytest.mark.parametrize("beta", [1.0, 1.99])
def test_a_repeated_key_stays_stable(backend, beta):
    case = ready_case([1024 if DEVICE == "cuda" else 40], **SMALL)
    case["q"][:] = case["k"][:] = torch.eye(case["k"].shape[-1])[0]
    case["g"].zero_(), case["beta"].fill_(beta)
    want = gradients(case, "torch", dtype=torch.float64) if DEVICE == "cuda" else exact_gradients(case)
    assert_gradients_close(gradients(case, backend), want, REPEATED_KEY_TOLERANCE[SMALL["dtype"]])


@pytest.mark.memcheck
def test_the_initial_states_gradient_can_be_had_alone(backend):
    """As a rank needs it, before it knows the gradient of the state that it hands on."""
    case = raw_case([40], gate="bounded_slow", **SMALL)
    inputs = KdaInputs._make(map(case.get, KdaInputs._fields))
    fused = {name: case[name] for name in KdaOptions._fields if name in case}
    got = dispatch.run(inputs, KdaOptions(**fused), backend, cotangent(case["v"]), None, state_only=True)
    want = differentiate(lambda case: recurrent_kda(**case)[:1], case, torch.float64)
    assert_gradients_close(got, {"initial_state": want["initial_state"]}, TOLERANCE[SMALL["dtype"]])


def test_with_no_tokens_the_states_gradient_passes_through(backend):
    case = raw_case([0, 0], **SMALL)
    got = gradients(case, backend)
    assert torch.equal(got.pop("initial_state"), cotangent(case["initial_state"]))
    assert not any(x.any() for x in got.values())


def test_the_torch_backend_carries_its_gradients_between_windows(replanned):
    replanned(torch_plan, "WINDOW_ELEMENTS", 1), replanned(torch_plan, "GPU_WINDOW_ELEMENTS", 1)
    assert_gradients_right(raw_case([150, 70], **SMALL), "torch")


def test_decode_has_the_same_gradients():
    case = raw_case([3, 1], **SMALL)
    got = differentiate(functools.partial(decode, backend="auto"), case)
    assert_identical(got.values(), gradients(case, "auto").values())


@pytest.mark.gpu
@pytest.mark.parametrize("gate", ["softplus", "bounded_slow", "bounded_fast"])
def test_a_large_ragged_batch_is_right_and_gives_the_same_bits_every_time(kernels, gate):
    case = raw_case([1300, 0, 33, 547, 1], heads=32, gate=gate)
    first = gradients(case, kernels)
    assert_gradients_close(first, gradients(case, "torch", dtype=torch.float64), TOLERANCE[torch.bfloat16])
    cotangents = [cotangent(case["v"]), cotangent(case["initial_state"])]
    for _ in range(20):
        assert_identical(gradients(case, kernels, cotangents=cotangents).values(), first.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dims"),
    [
        (torch.float16, (128, 128)),
        (torch.float32, (128, 128)),
        (torch.bfloat16, (64, 64)),
        (torch.bfloat16, (32, 16)),
        (torch.bfloat16, (100, 136)),
        (torch.bfloat16, (256, 256)),
    ],
    ids=str,
)
def test_other_dtypes_and_head_sizes(dtype, dims):
    assert_gradients_right(raw_case([130, 20], heads=8, dtype=dtype, dims=dims), "triton")


@pytest.mark.gpu
@pytest.mark.memcheck
def test_every_length_of_a_last_block(kernels):
    case = raw_case([1, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 97, 127], heads=4, gate="bounded_slow")
    case |= {name: case[name][:, :, ::2] for name in "qk"}
    got, want = gradients(case, kernels), gradients(case, "torch", dtype=torch.float64)
    for start, end in itertools.pairwise(case["cu_seqlens"].tolist()):
        own = ({name: found[name][:, start:end] for name in "qkvg"} for found in (got, want))
        assert_gradients_close(*own, TOLERANCE[torch.bfloat16])


@pytest.mark.gpu
@pytest.mark.memcheck
def test_boundaries_out_of_order_or_range_cause_no_stray_access_and_no_hang(kernels):
    case = raw_case([70, 60, 1, 1])
    want = gradients(case, kernels)
    gradients(case | {"cu_seqlens": boundaries(-5, 1000, 3, 131, 2)}, kernels)
    assert_identical(gradients(case, kernels).values(), want.values())


@pytest.mark.gpu
@pytest.mark.parametrize("gate_dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_float16_inputs_with_a_gate_of_any_dtype(kernels, gate_dtype):
    case = raw_case([130, 20], heads=8, dtype=torch.float16)
    case["g"] = case["g"].to(gate_dtype)
    assert_gradients_right(case, kernels)


@pytest.mark.gpu
@pytest.mark.memcheck
def test_misaligned_inputs_and_a_broadcast_gradient_give_the_plain_result(kernels):
    case = dense(raw_case([70, 70], heads=4))
    broadcast = cotangent(case["v"][:1, :1, :1]).expand_as(case["v"])
    d_final = cotangent(case["initial_state"])
    want = gradients(case, kernels, cotangents=[broadcast.contiguous(), d_final])
    assert_identical(gradients(case, kernels, cotangents=[broadcast, d_final]).values(), want.values())
    shifted = case | {name: F.pad(case[name], (1, 0))[..., 1:] for name in PER_TOKEN}
    assert_gradients_close(gradients(shifted, kernels, cotangents=[broadcast, d_final]), want, 1e-3)


@pytest.mark.gpu
def test_a_sequence_has_the_same_bits_alone_as_among_many(kernels):
    """On Hopper two CTAs share each of a few states, and one takes each of many."""
    many = raw_case([100] * 20, heads=4)
    alone = rows(many, 0, 100, many["initial_state"][:1])
    got, want = (gradients(x, kernels, cotangents=[x["v"], x["initial_state"]]) for x in (many, alone))
    assert_identical([got[name][:, :100] for name in PER_TOKEN], [want[name] for name in PER_TOKEN])


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_trial_passes_the_tuned_kernels_and_notices_a_wrong_scale(gate_form):
    def scaled(factor):
        def differentiate(inputs, options, backend, *rest):
            scale = 0.1 * (1 if backend == "torch" else factor)
            return dispatch.run(inputs, options._replace(scale=scale), backend, *rest)

        return gradient_error(differentiate, hopper.BACKEND, torch.device(DEVICE), gate_form == "per_head")

    assert scaled(1) <= trial.TOLERANCE < scaled(1.02)


@pytest.mark.gpu
def test_nan_in_one_sequence_changes_no_bit_of_anothers_gradients(kernels):
    case = raw_case([70, 50])
    want = gradients(case, kernels)
    case["k"][:, 69] = torch.nan
    got = gradients(case, kernels)
    assert_identical(*([found[name][:, 70:] for name in PER_TOKEN] for found in (got, want)))
    assert got["v"][:, :70].isnan().any()


@pytest.mark.gpu
def test_a_captured_step_replays_with_other_boundaries(kernels):
    case = raw_case([100, 60])
    cotangents = [cotangent(case["v"]), cotangent(case["initial_state"])]
    gradients(case, kernels, cotangents=cotangents)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gradients(case, kernels, cotangents=cotangents)
    case["cu_seqlens"].copy_(boundaries(0, 7, 140))
    graph.replay()
    assert_identical(got.values(), gradients(case, kernels).values())


@pytest.mark.gpu
@pytest.mark.large
def test_gradients_past_two_to_the_31_elements(kernels):
    """The last sequence of a huge batch has the bits that it has alone."""
    tokens, alone = 175_000, raw_case([100], heads=96) | {"initial_state": None}
    case = alone | {
        name: alone[name].repeat(1, tokens // 100, *[1] * (alone[name].ndim - 2)) for name in PER_TOKEN
    }
    case["cu_seqlens"] = boundaries(0, tokens - 100, tokens)

    def output_of(case):
        return run(case, kernels)[:1]

    got, want = (differentiate(output_of, x, cotangents=[x["v"]]) for x in (case, alone))
    assert_identical([got[name][:, -100:] for name in PER_TOKEN], [want[name] for name in PER_TOKEN])
