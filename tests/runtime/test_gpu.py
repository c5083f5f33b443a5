"""Launches, in each kind of CUDA context and under a Triton release that is new to them."""

import logging
import warnings

import pytest
import torch

from tests.runtime.test_plain import convolution, linear, prefill
from tests.support.cases import assert_identical, raw_case, run
from tilewright.bench.timing import device_us
from tilewright.runtime import device, trial
from tilewright.runtime.cache import clear_caches
from tilewright.runtime.compat import spin
from tilewright.runtime.log import announce

pytestmark = pytest.mark.gpu


@pytest.mark.large  # it compares times
def test_under_a_green_context_a_call_is_in_order_and_inside_the_partition():
    case = raw_case([8192], heads=32)
    values, want, whole_us = case["v"].clone(), run(case, "auto"), device_us(lambda: run(case, "auto"))
    case["v"].zero_()
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        spin(100_000_000)
        case["v"].copy_(values)  # a launch in another context would not wait for this
        assert_identical(run(case, "auto"), want)
        assert device_us(lambda: run(case, "auto")) > 2 * whole_us
    finally:
        torch.cuda.synchronize()
        context.pop_context()
    assert_identical(run(case, "auto"), want)


@pytest.mark.hopper
@pytest.mark.parametrize("op", [prefill, linear, convolution])
def test_an_untried_triton_gets_a_trial_and_its_own_launcher(op, monkeypatch, caplog):
    call, tensors = op("hopper" if op is convolution else "auto")  # an input this short would get no trial
    want = call(**tensors)
    monkeypatch.setattr(device.Device, "is_among", lambda self, proven: proven is None)
    monkeypatch.setattr(trial, "verdicts", {})
    caplog.set_level(logging.INFO, "tilewright")
    announce.cache_clear()
    clear_caches()
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert_identical(call(**tensors), want)
    finally:
        clear_caches()
    assert [(x.backend, verdict) for x, verdict in trial.verdicts.items()] == [("hopper", None)]
    assert "kernels go through Triton's launcher" in caplog.text
