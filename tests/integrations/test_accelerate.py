"""An accelerated module is still an ordinary one: it is freed, copied and replicated as before."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.support.cases import DEVICE
from tests.vocoder.test_vocoder import count_ops, make_dac
from tilewright.integrations import vocoders
from tilewright.integrations.hosts import replace_forward, stock_class
from tilewright.runtime.device import Device


def doubled(layer, x):
    return 2 * stock_class(layer).forward(layer, x)


def make_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    for _ in range(2):  # a second time changes nothing
        replace_forward(layer, doubled)
    return layer


@pytest.mark.parametrize(
    "make", [make_layer, lambda: tw.accelerate(make_dac()).decoder], ids=["layer", "dac"]
)
def test_the_weights_are_freed_with_the_last_reference(make):
    module = make()
    gc.collect()
    weight = weakref.ref(next(module.parameters()))
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "duplicate",
    [nn.Module._replicate_for_data_parallel, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["DataParallel", "deepcopy", "pickle"],
)
def test_a_duplicate_runs_the_new_forward_on_its_own_weights(duplicate):
    layer = make_layer()
    twin = duplicate(layer)
    twin.weight, twin.bias = nn.Parameter(torch.full((1, 1), 5.0)), None
    assert (layer(torch.ones(1)).item(), twin(torch.ones(1)).item()) == (2, 10)
    assert type(twin).__name__ == "Linear"
    assert nn.Linear.forward is not doubled


def test_without_kernels_dac_runs_its_stock_code(monkeypatch):
    monkeypatch.setattr(vocoders, "describe_device", lambda _: Device("CPU", "cpu", "3.6.0"))
    model, audio = tw.accelerate(make_dac()), torch.zeros(1, 1, 200, device=DEVICE)
    assert count_ops(lambda: model(audio)) == []


def test_a_dac_with_the_forward_that_an_earlier_release_pickled_still_runs():
    stock, audio = make_dac().encoder, torch.randn(1, 1, 40, device=DEVICE)
    old = copy.deepcopy(stock)
    old.forward = functools.partial(pickle.loads(b"ctilewright.integrations.dac\n_forward\n."), old)
    assert set(count_ops(lambda: old(audio))) == {"convolution"}
    torch.testing.assert_close(old(audio), stock(audio))
