"""Which toolchains are trusted, and the trials that the others get."""

import pytest
import torch

from tilewright.conv.dispatch import CONVOLUTION
from tilewright.gemm.dispatch import LINEAR
from tilewright.kda.dispatch import PREFILL
from tilewright.runtime import trial
from tilewright.runtime.device import Device, default_device

TUNED = [PREFILL, LINEAR, CONVOLUTION]


@pytest.mark.parametrize("dispatcher", TUNED, ids=lambda x: x.op)
@pytest.mark.parametrize(
    ("arch", "triton", "trusted"),
    [
        ("sm_90", "3.6.0", True),
        ("sm_90", "3.7.1", False),
        ("sm_90", "3.60.0", False),
        ("sm_100", "3.6.0", False),
    ],
)
def test_a_tuned_backend_is_trusted_only_with_a_pair_that_has_been_tested(dispatcher, arch, triton, trusted):
    *others, portable, _ = dispatcher.backends
    tuned = [backend for backend in others if backend.launches != portable.launches]
    assert {Device("GPU", arch, triton).is_among(backend.proven) for backend in tuned} == {trusted}
    assert Device("GPU", arch, triton).is_among(portable.proven)


@pytest.mark.parametrize("dispatcher", TUNED, ids=lambda x: x.op)
def test_a_trial_passes_a_right_backend_and_leaves_the_random_state_alone(dispatcher):
    before = torch.get_rng_state()
    assert dispatcher.trial_error(dispatcher.backends[-1], default_device()) <= trial.TOLERANCE / 2
    assert torch.equal(torch.get_rng_state(), before)
