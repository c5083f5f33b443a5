"""`tw.rms_norm_gated` on every backend, against PyTorch's own norm in float64."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.cases import DEVICE, assert_identical
from tests.support.layers import USUAL, assert_all_close, widened, with_gradients
from tests.support.products import normal
from tilewright.norms.dispatch import normalize_in_place

pytestmark = pytest.mark.backends("portable")


def norm_case(*shape, dtype=USUAL):
    shapes = {"x": shape, "g": shape, "weight": shape[-1:], "bias": shape[-1:]}
    return {name: normal(*x, dtype=dtype, seed=n) for n, (name, x) in enumerate(shapes.items())}


def ours(backend="auto", **options):
    return lambda **case: [tw.rms_norm_gated(**case, **options, backend=backend)]


def exact(activation="swish", eps=1e-6):
    def call(x, g, weight=None, bias=0):
        gate = (torch.sigmoid if activation == "sigmoid" else F.silu)(g.reshape(x.shape))
        return [(F.rms_norm(x, x.shape[-1:], weight, eps) + bias) * gate]

    return call


def check(case, backend, **options):
    assert_all_close(
        with_gradients(ours(backend, **options), case), with_gradients(exact(**options), widened(case))
    )


@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("activation", ["sigmoid", "swish"])
def test_the_output_and_every_gradient_are_right(backend, activation):
    check(norm_case(2, 37, 3, 128), backend, activation=activation, eps=1e-2)


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(96,), (50, 3), (5, 192), (3, 5000)], ids=str)
def test_any_shape_with_no_epsilon(backend, shape):
    check(norm_case(*shape), backend, eps=0)


def test_rows_too_wide_for_the_kernels_run_on_pytorch():
    check(norm_case(2, 9000), "auto")


def test_the_parameters_are_optional_and_the_gate_may_merge_its_heads(backend):
    case = norm_case(5, 3, 64)
    check({"x": case["x"], "g": case["g"].flatten(1)}, backend)


def test_dtypes_mix(backend):
    case = norm_case(9, 128, dtype=torch.float32)
    check(case | {"x": case["x"].half()}, backend)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: torch.cat([x, x], 2)[:, :, 3:],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    ],
    ids=["slice", "permuted", "transposed", "misaligned"],
)
def test_any_strides(backend, lay_out):
    case = norm_case(2, 5, 3, 64)
    strided = {"x": lay_out(case["x"]), "g": lay_out(case["g"]), "weight": case["weight"].repeat(2)[::2]}
    check(case | strided, backend)


@pytest.mark.memcheck
@pytest.mark.parametrize("rows", [slice(30), slice(0, 30, 2)], ids=["contiguous", "strided"])
def test_a_hosts_buffer_is_normalised_in_place_and_its_other_rows_are_kept(backend, rows):
    x, g, weight, bias = norm_case(37, 3, 128).values()
    want = x.clone()
    want[rows] = tw.rms_norm_gated(x[rows], g[rows], weight, bias, backend=backend)
    normalize_in_place(x[rows], g[rows], weight, bias, True, 1e-6, backend)
    assert torch.equal(x, want)


def test_extreme_gates_and_rows_of_zeros_stay_finite(backend):
    case = norm_case(4, 64, dtype=torch.float32)
    case["g"][0], case["g"][1], case["x"][2] = 1e4, -1e4, 0
    for activation in ("sigmoid", "swish"):
        check(case, backend, activation=activation)


def test_a_nan_shows_in_its_own_row_alone(backend):
    case = norm_case(4, 64)
    case["x"][1, 5] = case["g"][2, 7] = torch.nan
    assert ours(backend)(**case)[0].isnan().sum(1).tolist() == [0, 64, 1, 0]


@pytest.mark.parametrize("shape", [(0, 64), (3, 0)], ids=str)
def test_empty_inputs_give_empty_outputs(backend, shape):
    y, _, _, d_weight, _ = with_gradients(ours(backend), norm_case(*shape))
    assert y.shape == shape
    assert not d_weight.any()


def test_flas_residual_and_prenorm(backend):
    case, residual = norm_case(4, 64, dtype=torch.float16), normal(4, 64, dtype=torch.float32, seed=9)
    got = tw.rms_norm_gated(*case.values(), "silu", residual, True, backend=backend)
    total = case["x"].double() + residual
    assert_all_close(got, [*exact()(**widened(case) | {"x": total}), total])
    assert [x.dtype for x in got] == [torch.float16, torch.float32]
    assert tw.rms_norm_gated(**case, prenorm=True, residual_in_fp32=True)[1].dtype == torch.float32


def test_gradients_repeat_bit_for_bit(backend):
    case = norm_case(3000 if DEVICE == "cuda" else 9, 32, 128)
    assert_identical(with_gradients(ours(backend), case), with_gradients(ours(backend), case))


def test_the_op_passes_opcheck():
    tensors = [x.requires_grad_() for x in norm_case(3, 2, 16, dtype=torch.float32).values()]
    torch.library.opcheck(torch.ops.tilewright.rms_norm_gated, (*tensors, True, 1e-6, "auto"))


def test_a_compiled_step_is_one_graph_for_any_length():
    torch.compiler.reset()
    compiled = torch.compile(ours(), fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for tokens, stance in ((5, "default"), (7, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, norm_case(tokens, 2, 16))
        assert_identical(got, with_gradients(ours(), norm_case(tokens, 2, 16)))


def test_second_derivatives_are_right():
    leaves = [x.requires_grad_() for x in norm_case(2, 3, dtype=torch.float64).values()]
    assert torch.autograd.gradgradcheck(tw.rms_norm_gated, leaves)


@pytest.mark.gpu
@pytest.mark.large
def test_a_tensor_past_2_to_the_31_elements():
    x = normal(1024, 32, 128).repeat(520, 1, 1).requires_grad_()
    y = tw.rms_norm_gated(x, x.detach())
    [dx] = torch.autograd.grad(y, x, x.detach())
    assert_identical([y[-1024:], dx[-1024:]], [y[:1024], dx[:1024]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": None}, TypeError, "g must be a torch.Tensor, got None"),
        ({"weight": 1.0}, TypeError, "weight must be a torch.Tensor, got float"),
        ({"x": normal(3, 2, 16).int()}, TypeError, "x must have one of the dtypes"),
        ({"g": normal(2, 3, 16)}, ValueError, "g must have shape"),
        ({"g": normal(6, 16)}, ValueError, "g must have shape"),
        ({"weight": normal(32)}, ValueError, "weight must have shape"),
        ({"residual": normal(16)}, ValueError, "residual must have shape"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
        ({"eps": -1}, ValueError, "eps must not be negative"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_mistake_is_named(change, error, message):
    with pytest.raises(error, match=message):
        tw.rms_norm_gated(**norm_case(3, 2, 16) | change)
