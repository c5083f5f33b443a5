"""Tracing an epilogue, and running it inside `linear`."""

import functools
import math
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.cases import DEVICE, assert_identical
from tests.support.products import assert_close, linear, make_weight, normal, product
from tilewright.epilogues import reference
from tilewright.epilogues.reference import FUNCTIONS

pytestmark = [pytest.mark.sample, pytest.mark.backends("linear")]


@tw.epilogue
def residual_snake(acc, skip, alpha):
    total = acc + skip
    return total, tw.ops.snake(total, alpha)


def test_an_epilogue_prints_its_graph():
    assert str(residual_snake) == (
        "residual_snake(acc, skip, alpha):\n    %0 = acc + skip\n    %1 = snake(%0, alpha)\n    return %0, %1"
    )


def test_a_function_is_traced_once_and_repeated_work_is_shared():
    calls = []
    twice = tw.epilogue(lambda acc: calls.append(1) or tw.ops.exp(acc) + tw.ops.exp(acc))
    for m in (1, 2):
        tw.linear(normal(m, 16), normal(8, 16), epilogue=twice, backend="torch")
    assert calls == [1]
    assert str(twice).count("exp") == 1


@pytest.mark.memcheck
@pytest.mark.parametrize(("m", "k"), [(9, 128), (9, 2048), (150, 128)], ids=["small", "split", "large"])
def test_several_outputs_are_right(backend, m, k):
    x, weight, bias = normal(m, k), make_weight(136, k, "mxfp4"), normal(136)
    skip, alpha = normal(m, 136), normal(136, dtype=torch.float32)
    got = linear(x, weight, bias, epilogue=residual_snake.bind(skip=skip, alpha=alpha), backend=backend)
    total = product(x, weight) + bias + skip
    assert isinstance(got, tuple)
    assert_close(got[0], total)
    assert_close(got[1], total + (alpha * total).sin() ** 2 / alpha)


def elementwise(function, x, backend, **operands):
    """The epilogue alone, in float32: the product is 0, and the bias is x."""
    zeros = normal(len(x), 16).zero_(), normal(x.shape[1], 16).zero_()
    bound = tw.epilogue(function).bind(**operands)
    return tw.linear(*zeros, x, epilogue=bound, out_dtype=torch.float32, backend=backend)


def activations(x):
    """Runs on symbols and on tensors alike."""
    arithmetic = 2 - x, 3 / x, -x, abs(x), x**3, torch.maximum(x, 1 - x), x.clamp(-1, 2), x.clamp(max=1)
    return (
        *arithmetic,
        F.relu(x),
        F.silu(x),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        x.tanh(),
        x.sigmoid(),
        x.exp(),
        F.leaky_relu(x, 0.1),
        F.elu(x, 0.7),
    )


def test_every_node_is_right_over_a_wide_range_and_passes_nan_on(backend):
    sizes = torch.logspace(-6, 1.8, 255, device=DEVICE)
    x = torch.cat([sizes, -sizes, sizes.new_tensor([torch.nan, 1e-30])]).view(4, 128)
    got = elementwise(activations, x, backend)
    for n, (ours, want) in enumerate(zip(got, activations(x.double()), strict=True)):
        slack = 3e-7 * x.abs().double() * (n in (10, 11))  # GELU's left tail cancels, in PyTorch too
        assert ((ours - want).abs() <= 1e-5 * want.abs() + slack + 1e-37).sum() == x.numel() - 1, n
        assert torch.equal(ours.isnan(), want.isnan()), n
    assert all(
        name in str(tw.epilogue(activations))
        for name in set(FUNCTIONS) - {"add", "sub", "mul", "div", "snake", "sine_squared"}
    )


def test_snake_is_right_for_tiny_zero_and_huge_arguments(backend):
    x = normal(16, 8, dtype=torch.float32) * 3
    alpha = torch.tensor([0, 1e-5, -1e-9, 1e-40, 0.1, 2, -7, 1e4], device=DEVICE)
    got = elementwise(lambda acc, alpha: tw.ops.snake(acc, alpha), x, backend, alpha=alpha)
    want = x + ((alpha.double() * x).sin() ** 2 / alpha).nan_to_num(0)
    assert ((got - want).abs() <= 1e-6 * (x.abs() + want.abs())).all()
    assert torch.equal(got[:, 0], x[:, 0])


@pytest.mark.memcheck
def test_operands_broadcast_as_tensors_do(backend):
    x, weight = normal(2, 5, 128), make_weight(40, 128, "int8")
    operands = {
        "number": 0.5,
        "scalar": normal(dtype=torch.float32),
        "channel": normal(80)[::2],
        "row": normal(2, 5, 1, dtype=torch.float16),
        "batch": normal(2, 1, 40),
        "position": normal(5, 40),
        "whole": normal(40, 2, 5).permute(1, 2, 0),
        "mask": normal(2, 5, 40) > 0,
    }

    @tw.epilogue
    def mix(acc, number, scalar, channel, row, batch, position, whole, mask, *, shift=3):
        return (acc * number + scalar) * channel + row * batch - position + whole * mask + shift, channel

    got = linear(x, weight, epilogue=mix.bind(**operands), backend=backend)
    want = mix(
        product(x, weight), **{name: x.double() if torch.is_tensor(x) else x for name, x in operands.items()}
    )
    assert_close(got[0], want[0])
    assert_close(got[1], want[1].expand_as(want[0]))


def test_an_epilogue_can_call_another():
    outer = tw.epilogue(lambda acc, alpha: residual_snake(acc, 1, alpha)[1])
    assert str(outer).splitlines()[1:] == ["    %0 = acc + 1.0", "    %1 = snake(%0, alpha)", "    return %1"]


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda acc: acc if acc > 0 else 0, "compares or branches"),
        (lambda acc: max(acc, 0), "compares or branches"),
        (lambda acc: math.sin(acc), "as a Python number"),
        (lambda acc: acc.sum(), "calls sum"),
        (lambda acc: F.softmax(acc, -1), "calls softmax"),
        (lambda acc: acc[0], "indexes"),
        (lambda acc: acc * OUTSIDE, "tensor from outside"),
        (lambda acc: OUTSIDE * acc, "tensor from outside"),
        (lambda acc: acc**0.5, "power"),
        (lambda acc: None, "returns a NoneType"),
        (lambda acc: (), "returns nothing"),
        (lambda *values: values[0], "under a name"),
        (lambda: 1, "must take the accumulator"),
    ],
)
def test_a_function_that_cannot_be_traced_says_why(function, why):
    with pytest.raises(TypeError, match=f"cannot be traced as an epilogue: .*{why}"):
        tw.epilogue(function)


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ({"skip": 1}, TypeError, r"takes the operands \['skip', 'alpha'\], got \['skip'\]"),
        ({"skip": 1, "alpha": 1, "beta": 1}, TypeError, "takes the operands"),
        ({"skip": 1, "alpha": "1"}, TypeError, "alpha must be a tensor or a number"),
        (
            {"skip": 1, "alpha": normal(3)},
            ValueError,
            r"alpha must broadcast to the output, \[3, 8\], got \[3\]",
        ),
        ({"skip": normal(2, 3, 8), "alpha": 1}, ValueError, "skip must broadcast"),
    ],
)
def test_a_wrong_operand_is_named(operands, error, message):
    with pytest.raises(error, match=message):
        tw.linear(normal(3, 16), normal(8, 16), epilogue=residual_snake.bind(**operands))


@pytest.mark.parametrize(
    ("x", "alpha", "options"),
    [([0, 1], 1, {}), ([300], 1e-3, {}), ([1, 2], 12, {"logscale": True}), ([0, 1], 1, {"beta": 1e-6})],
)
def test_on_fp16_tensors_snake_is_computed_as_the_op_computes_it(x, alpha, options):
    x, alpha = (torch.tensor(values, dtype=torch.float16) for values in (x, alpha))
    x = x * (1e-3 if "beta" in options else 1)
    got = tw.ops.snake(x, alpha, **options)
    assert got.isfinite().all()
    torch.testing.assert_close(got, tw.snake(x, alpha, **options))


def test_numbers_promote_integer_tensors_as_in_pytorch():
    assert tw.ops.clamp(torch.arange(3), 0.5, 1.5).tolist() == [0.5, 1, 1.5]
    assert tw.ops.clamp(torch.arange(3), 1, 1).dtype == torch.int64
    assert tw.ops.maximum(torch.ones(1, dtype=torch.float16), 0.1).dtype == torch.float16
    torch.testing.assert_close(tw.ops.snake(torch.arange(3), 0.5), tw.snake(torch.arange(3.0), 0.5))


def test_an_epilogue_survives_pickle_with_its_defaults():
    @tw.epilogue
    def gated(acc, gate, *, gain=2.0):
        return acc, gain * tw.ops.snake(acc, gate) + 1

    restored = pickle.loads(pickle.dumps(gated))
    x, gate = torch.randn(2, 4, 4)
    assert repr(restored) == repr(gated)
    assert_identical(restored(x, gate), gated(x, gate))
    assert_identical(*(tw.linear(x, x, epilogue=fused.bind(gate=gate)) for fused in (restored, gated)))


def long_epilogue(nodes):
    return tw.epilogue(lambda acc: functools.reduce(lambda x, _: tw.ops.tanh(x), range(nodes), acc))


def test_an_epilogue_past_the_limit_is_refused_at_once():
    long_epilogue(256)
    with pytest.raises(TypeError, match="it has 500 operations and constants, and the limit is 256"):
        long_epilogue(500)


def test_the_torch_backend_keeps_only_the_values_that_it_still_needs(monkeypatch):
    alive, most = weakref.WeakSet(), []

    def tanh(x):
        alive.add((y := x.tanh()).untyped_storage())
        most.append(len(alive))
        return y

    monkeypatch.setitem(reference.FUNCTIONS, "tanh", tanh)
    tw.linear(torch.ones(4, 4), torch.ones(4, 4), epilogue=long_epilogue(100))
    assert (len(most), max(most)) == (100, 2)
