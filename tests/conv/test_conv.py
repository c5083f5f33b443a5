"""Both convolutions are right for every geometry, layout and dtype, on every backend."""

import random

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.cases import DEVICE, assert_passes_opcheck
from tests.support.products import normal
from tests.support.signals import (
    assert_close,
    channels_last,
    convolve,
    dtype_for,
    exact,
    layer,
    residual_snake,
)

pytestmark = pytest.mark.backends("conv")

LAYERS = {
    "dilated": ((96, 96, 7), {"dilation": 3, "padding": 9}),
    "pointwise": ((64, 192, 1), {}),
    "strided": ((32, 64, 8), {"stride": 4, "padding": 2}),
    "transposed": ((64, 96, 8), {"stride": 4, "padding": 2, "transposed": True}),
    "grouped": ((40, 24, 3), {"groups": 2, "padding": 1}),
    "grouped_transposed": ((40, 24, 5), {"groups": 2, "stride": 3, "transposed": True}),
    "one_output": ((96, 1, 7), {"padding": 3}),
}
DEPTHWISE = {
    "plain": ((40, 40, 7), {"groups": 40, "dilation": 3, "padding": 9}),
    "multiplied": ((5, 15, 4), {"groups": 5, "stride": 2}),
    "transposed": ((24, 24, 12), {"groups": 24, "stride": 2, "padding": 5, "transposed": True}),
    "one_input": ((1, 64, 7), {"padding": 3}),
}


def make(sizes, options, length, dtype):
    shaping = {name: options[name] for name in ("groups", "transposed") if name in options}
    return layer(*sizes, length, dtype, **shaping)


def assert_right_with_an_epilogue(sizes, options, length, backend, layout=channels_last):
    x, weight, bias = make(sizes, options, length, dtype_for(backend))
    want = exact(x, weight, bias, **options)
    skip, alpha = layout(normal(*want.shape, dtype=x.dtype)), normal(want.shape[1], 1, dtype=torch.float32)
    epilogue = residual_snake.bind(skip=skip, alpha=alpha)
    got = convolve(layout(x), weight, bias, **options, epilogue=epilogue, backend=backend)
    for output, expected in zip(got, residual_snake(want, skip.double(), alpha.double()), strict=True):
        assert_close(output, expected)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous], ids=["last", "first"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_vocoders_layers_are_right_in_both_layouts(backend, name, layout):
    assert_right_with_an_epilogue(*LAYERS[name], 140, backend, layout)


@pytest.mark.memcheck
@pytest.mark.backends("portable")
@pytest.mark.parametrize("layout", [channels_last, torch.Tensor.contiguous], ids=["last", "first"])
@pytest.mark.parametrize("name", DEPTHWISE)
def test_depthwise_layers_are_right_in_both_layouts(backend, name, layout):
    assert_right_with_an_epilogue(*DEPTHWISE[name], 70, backend, layout)


@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("seed", range(16))
def test_any_geometry_is_right(backend, seed):
    draw = random.Random(seed)
    groups, stride, dilation, taps = (draw.randint(1, most) for most in (2, 6, 6, 6))
    options = {"groups": groups, "stride": stride, "dilation": dilation, "transposed": seed % 2 == 1}
    options["padding"] = draw.randint(0, 8)
    if options["transposed"]:
        options["output_padding"] = draw.randrange(max(stride, dilation))
    sizes = groups * draw.randint(2, 15), groups * draw.randint(1, 16), taps
    x, weight, bias = make(sizes, options, draw.randint(31, 60), dtype_for(backend))
    assert_close(convolve(x, weight, bias, **options, backend=backend), exact(x, weight, bias, **options))


@pytest.mark.backends("portable")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_depthwise_layer_whose_every_size_is_odd_is_right(backend, transposed):
    x, weight, _ = layer(3, 3, 5, 33, dtype_for(backend), batch=1, groups=3)
    options = {"groups": 3, "transposed": transposed}
    assert_close(convolve(x.contiguous(), weight, **options, backend=backend), exact(x, weight, **options))


def test_padding_can_be_causal_or_named(backend):
    x, weight, _ = layer(16, 16, 4, 30, dtype_for(backend))
    causal = tw.conv1d(x, weight, None, 1, (9, 0), 3, backend=backend)
    assert_close(causal, exact(F.pad(x, (9, 0)), weight, dilation=3))
    assert_close(tw.conv1d(x, weight, padding="same", backend=backend), exact(F.pad(x, (1, 2)), weight))
    assert_close(tw.conv1d(x, weight, stride=(1,), padding="valid", backend=backend), exact(x, weight))
    cropped = tw.conv_transpose1d(x, weight, None, 2, (0, 2), backend=backend)
    assert_close(cropped, exact(x, weight, stride=2, transposed=True)[..., :-2])


VIEWS = {
    "unbatched": lambda x: x[0],
    "one_frame": lambda x: x[..., :1],
    "cropped": lambda x: x[..., 3:-4],
    "every_other": lambda x: x[..., ::2],
    "some_channels": lambda x: channels_last(torch.cat([x, x * torch.nan], dim=1))[:, :16],
    "misaligned": lambda x: channels_last(F.pad(x, (0, 0, 1, 7)))[:, 1:17],
    "broadcast": lambda x: x[:1, :, :1].expand_as(x),
}


@pytest.mark.memcheck
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("view", VIEWS)
def test_any_view_of_the_input_and_the_weight_is_right(backend, view, stride):
    x, weight, bias = layer(16, 16, 3, 30, dtype_for(backend))
    x, weight = VIEWS[view](x), channels_last(weight)
    want = exact(x, weight, bias, stride=stride, padding=1)
    assert_close(tw.conv1d(x, weight, bias, stride, 1, backend=backend), want)


def test_operands_can_vary_by_batch_or_by_time(backend):
    x, weight, _ = layer(16, 16, 1, 30, dtype_for(backend))
    gain, envelope = normal(2, 16, 1), normal(30)
    film = tw.epilogue(lambda acc, gain, envelope, shift: acc * gain * envelope + shift)
    got = tw.conv1d(x, weight, epilogue=film.bind(gain=gain, envelope=envelope, shift=0.5), backend=backend)
    assert_close(got, film(exact(x, weight), gain, envelope, 0.5))


def test_an_operand_can_vary_by_batch_and_time_and_another_be_a_cropped_view(backend):
    x, weight, _ = layer(16, 16, 1, 30, dtype_for(backend))
    noise, skip = normal(2, 1, 30, dtype=x.dtype), channels_last(normal(2, 16, 36, dtype=x.dtype))[..., 3:-3]
    noisy = tw.epilogue(lambda acc, noise, skip: acc * noise + skip)
    got = tw.conv1d(x, weight, epilogue=noisy.bind(noise=noise, skip=skip), backend=backend)
    assert_close(got, noisy(exact(x, weight), noise, skip))


@pytest.mark.parametrize("name", ["dilated", "transposed"])
def test_float32_is_exact_unless_pytorch_allows_tf32(name):
    sizes, options = LAYERS[name]
    x, weight, bias = make(sizes, options, 20, torch.float32)
    for backend in ("short", "triton"):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got = convolve(x, weight, bias, **options, backend=backend)
        assert_close(got, exact(x, weight, bias, **options), 1e-6)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["dilated", "transposed", "grouped_transposed"])
def test_tf32_operands_are_rounded_rather_than_truncated(kernels, name):
    sizes, options = LAYERS[name]
    x, weight, bias = make(sizes, options, 20, torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        got = convolve(x, weight, bias, **options, backend=kernels)
    assert_close(got, exact(x, weight, bias, **options), 4e-4)


@pytest.mark.memcheck
@pytest.mark.short
@pytest.mark.parametrize(
    ("stride", "padding", "length"), [(1, 0, 62), (2, 1, 31), (2, 70, 80), (4, 0, 1), (8, 4, 32), (32, 5, 3)]
)
def test_frames_overlap_rightly_across_tiles_and_at_both_ends(stride, padding, length):
    options = {"stride": stride, "padding": padding, "output_padding": stride - 1, "transposed": True}
    assert_right_with_an_epilogue((32, 64 // stride, 2 * stride), options, length, "short")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_auto_takes_every_dtype(dtype):
    x, weight, bias = layer(16, 16, 3, 30, dtype)
    assert_close(tw.conv1d(x, weight, bias), exact(x, weight, bias))


def test_nan_reaches_only_the_outputs_that_read_it(backend):
    x, weight, _ = layer(24, 16, 3, 30, dtype_for(backend), groups=2)
    x[0, 12, 10] = x[1, 0, 0] = torch.nan
    got = tw.conv1d(x, weight, None, 2, 2, 2, 2, backend=backend)
    reads = exact(x.isnan(), torch.ones_like(weight), stride=2, padding=2, dilation=2, groups=2)
    assert torch.equal(got.isnan(), reads > 0)


@pytest.mark.parametrize("shape", [(0, 16, 30), (2, 16, 0)], ids=str)
def test_an_empty_input_gives_an_empty_output(backend, shape):
    assert tw.conv1d(normal(*shape), normal(16, 16, 3), normal(16), padding=1, backend=backend).shape == shape


def test_autocast_casts_as_it_does_for_pytorchs_convolution():
    x, weight, _ = layer(16, 16, 3, 30, torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = tw.conv1d(x, weight)
    assert torch.equal(out, tw.conv1d(x.bfloat16(), weight.bfloat16()))


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_are_right(transposed):
    tensors = [*layer(2, 2, 3, 5, torch.float64, transposed=transposed), normal(2, 1, dtype=torch.float64)]

    def call(x, weight, bias, alpha):
        epilogue = residual_snake.bind(skip=0.5, alpha=alpha)
        return convolve(x, weight, bias, transposed=transposed, stride=2, padding=(2, 1), epilogue=epilogue)

    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in tensors], fast_mode=True)


def test_it_is_an_op_that_compiles_whole_for_any_length():
    def call(x):
        return tw.conv1d(x, weight, bias, padding="same", epilogue=residual_snake.bind(skip=x, alpha=alpha))

    (x, weight, bias), alpha = layer(16, 16, 3, 30, torch.bfloat16), normal(16, 1)
    assert_passes_opcheck(lambda: call(x))
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for part in (x, x[..., :17]):
        assert all(map(torch.equal, compiled(part), call(part)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "input must be a torch.Tensor, got list"),
        ({"input": normal(30)}, ValueError, r"input must have shape \[B, C, T\] or \[C, T\], got \[30\]"),
        ({"input": normal(2, 8, 30)}, ValueError, r"weight must have shape .* C = 8"),
        ({"input": normal(2, 16, 2)}, ValueError, "input is too short: 2 samples"),
        ({"weight": normal(8, 16, 3).float()}, TypeError, "weight must have the input's dtype"),
        ({"bias": normal(7)}, ValueError, r"bias must have shape \[8\], got \[7\]"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias must be on x's device"),
        ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ({"stride": 1.5}, TypeError, "stride must be an integer"),
        ({"padding": (1, -1)}, ValueError, "padding must be at least 0"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"padding": "causal"}, ValueError, 'padding must be "same" or "valid"'),
        ({"groups": 3}, ValueError, "groups=3"),
        ({"epilogue": residual_snake.bind(skip=0, alpha=normal(8))}, ValueError, "alpha must broadcast"),
        ({"backend": "cudnn"}, ValueError, "backend must be one of"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        tw.conv1d(**{"input": normal(2, 16, 30), "weight": normal(8, 16, 3)} | change)
