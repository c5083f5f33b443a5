"""The anti-aliased Snake against its definition by convolutions, in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support.cases import DEVICE, assert_passes_opcheck
from tests.support.products import normal
from tilewright.activations.anti_aliased.op import ANTI_ALIASED, anti_aliased_snake
from tilewright.runtime.accuracy import relative_error

every_backend = pytest.mark.backends("portable")


def arguments(shape, dtype=torch.float32, has_beta=True):
    """The filters are random, since symmetric ones would hide a reversal."""
    up, down, alpha, beta = (
        0.4 * normal(*size, dtype=dtype, seed=n) for n, size in enumerate([(1, 1, 12)] * 2 + [shape[1:2]] * 2)
    )
    return [normal(*shape, dtype=dtype), up, down, alpha, *[beta.abs() + 0.1] * has_beta]


def oracle(x, up, down, alpha, beta=None, logscale=False):
    x, channels = F.pad(x.double(), (5, 5), mode="replicate"), len(alpha)
    x = 2 * F.conv_transpose1d(x, up.double().expand(channels, 1, 12), stride=2, groups=channels)[..., 15:-15]
    alpha, beta = (y.double()[:, None] for y in (alpha, alpha if beta is None else beta))
    alpha, beta = (alpha.exp(), beta.exp()) if logscale else (alpha, beta)
    x = F.pad(x + (alpha * x).sin().square() / (beta + 1e-9), (5, 6), mode="replicate")
    return F.conv1d(x, down.double().expand(channels, 1, 12), stride=2, groups=channels)


@every_backend
@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("length", [1, 2, 3, 5, 7, 8, 10, 14, 15, 100])
def test_every_sample_is_right_up_to_both_edges(backend, length):
    given = arguments((2, 6, length))
    got = anti_aliased_snake(*given, logscale=True, backend=backend)
    assert got.mT.is_contiguous()
    torch.testing.assert_close(got.double(), oracle(*given, logscale=True), rtol=2e-5, atol=2e-5)


@every_backend
@pytest.mark.memcheck
@pytest.mark.parametrize(("logscale", "has_beta"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-4), (torch.bfloat16, 4e-3)], ids=str)
def test_every_variant_with_odd_channels_and_strided_parameters(
    backend, dtype, tolerance, logscale, has_beta
):
    given = arguments((1, 7, 150), dtype, has_beta)
    given[3] = given[3].repeat_interleave(2)[::2]
    given[3][:2] = torch.tensor([0, -12.0 if logscale else 1e-5])
    got = anti_aliased_snake(*given, logscale=logscale, backend=backend)
    assert relative_error(got, oracle(*given, logscale=logscale), 1) < tolerance


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.memcheck
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-4), (torch.bfloat16, 4e-3)], ids=str)
@pytest.mark.parametrize("channels", [4, 24, 136])
def test_the_tensor_cores_are_right_wherever_an_edge_falls(dtype, tolerance, channels):
    for length in (*range(1, 20), *range(56, 76), *range(760, 780)):
        given = arguments((2, channels, length), dtype)
        got = anti_aliased_snake(*given, logscale=True, backend="ampere")
        torch.testing.assert_close(got.double(), oracle(*given, logscale=True), rtol=tolerance, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ampere", "triton"])
@pytest.mark.parametrize("shape", [(1, 24, 240_001), (3, 768, 3752), (1, 96, 40_000)], ids=str)
def test_long_segments_are_right(shape, name):
    given = arguments(shape, torch.bfloat16)
    got = anti_aliased_snake(*given, logscale=True, backend=name)
    torch.testing.assert_close(got.double(), oracle(*given, logscale=True), rtol=4e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.ampere
def test_the_tensor_cores_pass_their_trial():
    assert ANTI_ALIASED.trial_error(ANTI_ALIASED.backends[0], torch.device(DEVICE, 0)) < 3e-3


def test_gradients_are_right_and_opcheck_passes():
    leaves = [x.requires_grad_() for x in arguments((2, 4, 9))]
    got, want = (torch.autograd.grad(f(*leaves).square().sum(), leaves) for f in (anti_aliased_snake, oracle))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
    assert_passes_opcheck(functools.partial(anti_aliased_snake, *leaves))


def test_another_filter_is_refused():
    x, up, *rest = arguments((1, 4, 9))
    with pytest.raises(ValueError, match=r"up must have shape \[1, 1, 12\], got \[1, 1, 8\]"):
        anti_aliased_snake(x, up[..., :8], *rest)
