"""`linear` is right for every format, shape and stride, on every backend."""

import random

import pytest
import torch

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.products import FORMATS, assert_close, exact, linear, make_weight, normal, product

pytestmark = pytest.mark.backends("linear")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 12, 30, 64, 100, 300])
def test_every_format_is_right_at_every_tile_size(backend, format, m):
    x, weight, bias = normal(m, 384), make_weight(136, 384, format), normal(136)
    assert_close(linear(x, weight, bias, backend=backend), product(x, weight) + bias)


@pytest.mark.memcheck
@pytest.mark.parametrize("format", ["mxfp4", "int8"])
def test_segments_that_run_on_from_one_tile_to_the_next_add_up(backend, format):
    x, weight, bias = normal(3, 1664), make_weight(200, 1664, format), normal(200)
    assert_close(linear(x, weight, bias, backend=backend), product(x, weight) + bias)


@pytest.mark.parametrize("format", FORMATS)
def test_float16_is_right(backend, format):
    x, weight = normal(9, 384, dtype=torch.float16), make_weight(72, 384, format, torch.float16)
    out = tw.linear(x, weight, backend=backend)
    assert out.dtype == torch.float16
    assert_close(out, product(x, weight), 5e-4 if format == "plain" else 3e-3)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_float32_scales_and_the_lowest_code_are_right(backend, format):
    x, weight = normal(9, 256), make_weight(72, 256, format, torch.float32)
    weight.codes[:, ::3] = -128 if format == "int8" else 0
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("m", [5, 64, 128, 600] if DEVICE == "cuda" else [5, 70])
@pytest.mark.parametrize(("format", "k"), [("int4:32", 416), ("int4:64", 576)])
def test_int4_in_smaller_groups_is_right(backend, format, k, m):
    x, weight = normal(m, k), make_weight(136, k, format)
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.parametrize("m", [5, 140])
def test_mxfp4_activations_are_right(backend, m):
    x, weight = make_weight(m, 416, "mxfp4"), make_weight(72, 416, "mxfp4")
    assert tw.linear(x, weight, backend=backend).dtype == torch.bfloat16
    assert_close(linear(x, weight, backend=backend, out_dtype=torch.float32), product(x, weight), 1e-5)


@pytest.mark.sample
@pytest.mark.memcheck
@pytest.mark.parametrize("seed", range(8))
def test_any_shape_is_right(backend, seed):
    draw = random.Random(seed)
    format = FORMATS[seed % 4]
    step = {"mxfp4": 32, "int4": 128}.get(format, 16 if backend == "hopper" else 1)
    m, n, k = draw.randint(1, 16), draw.randint(1, 200), step * draw.randint(1, 700 // step)
    x, weight = normal(m, k), make_weight(n, k, format)
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.parametrize("format", ["plain", "int8"])
def test_auto_takes_any_k(format):
    x, weight = normal(13, 37), make_weight(75, 37, format)
    assert_close(tw.linear(x, weight), product(x, weight))


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 3), (0,), (3, 0)], ids=str)
def test_any_leading_shape_is_kept(backend, shape):
    x, weight = normal(*shape, 64), make_weight(136, 64, "mxfp4")
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_weight_gives_no_channels_or_the_bias(backend, format):
    assert tw.linear(normal(3, 128), make_weight(0, 128, format), backend=backend).shape == (3, 0)
    out = tw.linear(normal(3, 0), make_weight(8, 0, format), bias := normal(8), backend=backend)
    assert torch.equal(out, bias.expand(3, 8))


STRIDES = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced_in_time": lambda x: torch.cat([x, x], dim=1)[:, :4],
    "sliced_in_k": lambda x: torch.cat([x, x], dim=2)[..., :128],
    "misaligned": lambda x: torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view_as(x),
    "broadcast": lambda x: x[:1, :1].expand_as(x),
}


@pytest.mark.parametrize("format", ["plain", "mxfp4"])
@pytest.mark.parametrize("strides", STRIDES)
def test_strided_activations_are_right(backend, format, strides):
    x, weight = STRIDES[strides](normal(2, 4, 128)), make_weight(72, 128, format)
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.parametrize("format", FORMATS)
def test_interleaved_rows_of_one_expert_are_right(backend, format):
    x, weight = normal(9, 128), make_weight(144, 128, format)[1::2]
    assert_close(linear(x, weight, backend=backend), product(x, weight))


@pytest.mark.parametrize("requested", ["auto", "triton"])
def test_a_transposed_weight_is_right(requested):
    x, weight = normal(9, 128), make_weight(128, 72, "plain").T
    assert_close(linear(x, weight, backend=requested), product(x, weight))


@pytest.mark.memcheck
@pytest.mark.parametrize(("n", "k"), [(96, 160), (96, 96), (2880, 2880)])
def test_a_tail_adds_nothing_though_nan_lies_just_past_the_scales(backend, n, k):
    n = min(n, 96) if DEVICE == "cpu" and backend == "triton" else n  # the interpreter is slow
    weight, x = (
        make_weight(n, k, "mxfp4"),
        normal(9, k + 32).index_fill_(1, torch.arange(k, k + 32, device=DEVICE), torch.nan),
    )
    scales = torch.nn.functional.pad(weight.scales, (0, 16, 0, 1), value=0xFF)[:n, : k // 32]
    assert_close(
        linear(x[:, :k], tw.from_mxfp4(weight.codes, scales), backend=backend), product(x[:, :k], weight)
    )


def every_byte(scale):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(2, 128).repeat(4, 1)
    return tw.from_mxfp4(codes, torch.full((8, 8), scale, dtype=torch.uint8, device=DEVICE))


@pytest.mark.parametrize(
    ("scale", "size"), [(127, 1.0), (128, 1.0), (129, 1.0), (0, 2.0**100), (1, 2.0**100), (252, 2.0**-100)]
)
def test_every_code_is_exact_at_the_ends_of_the_scales_range(backend, scale, size):
    x, weight = torch.eye(256, dtype=torch.bfloat16, device=DEVICE) * size, every_byte(scale)
    out = tw.linear(x, weight, backend=backend, out_dtype=torch.float32)
    assert torch.equal(out.double(), exact(weight).T * size)
    if scale == 127:
        assert out[2 * 0x21 : 2 * 0x21 + 2, 0].tolist() == [0.5, 1.0]


def test_scales_on_both_sides_of_128_are_exact_beside_each_other(backend):
    x = torch.eye(256, dtype=torch.bfloat16, device=DEVICE)
    choices = torch.tensor([100, 127, 128, 129, 150], dtype=torch.uint8, device=DEVICE)
    scales = choices[torch.randint(5, (32, 8), generator=torch.Generator().manual_seed(0))]
    weight = tw.from_mxfp4(every_byte(0).codes.repeat(4, 1), scales)
    assert torch.equal(
        tw.linear(x, weight, backend=backend, out_dtype=torch.float32).double(), exact(weight).T
    )


@pytest.mark.parametrize("format", FORMATS)
def test_nan_shows_in_its_own_row_and_channel_alone(backend, format):
    x, weight = normal(9, 256).abs(), make_weight(72, 256, format)
    x[4, 200] = torch.nan
    if format == "mxfp4":
        weight.codes[7], weight.scales[7, -1] = 0x22, 0xFF  # an infinite scale would give infinity
    else:
        (weight if format == "plain" else weight.scales)[7, -1] = torch.nan
    want = torch.zeros(9, 72, dtype=torch.bool, device=DEVICE)
    want[4] = want[:, 7] = True
    assert torch.equal(tw.linear(x, weight, backend=backend).isnan(), want)


@pytest.mark.parametrize(("scale", "size"), [(95, 2.0**10), (145, 2.0**-12)])
def test_float16_activations_take_weights_that_float16_cannot_hold(backend, scale, size):
    x, weight = normal(9, 256, dtype=torch.float16) * size, every_byte(scale)
    assert_close(tw.linear(x, weight, backend=backend, out_dtype=torch.float32), product(x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_activations_keep_their_precision(dtype):
    x, weight = normal(9, 256, dtype=dtype), make_weight(72, 256, "int4")
    assert_close(tw.linear(x, weight), product(x, weight), 10 * torch.finfo(dtype).eps)


def test_autocast_casts_as_it_does_for_pytorchs_linear():
    x, weight = normal(9, 128, dtype=torch.float32), make_weight(72, 128, "plain", torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = tw.linear(x, weight)
    assert torch.equal(out, tw.linear(x.bfloat16(), weight.bfloat16()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor or a QuantizedTensor, got list"),
        (
            {"x": normal(3, 64)},
            ValueError,
            r"weight must have shape \[N, K\] with x's K = 64, got \[8, 128\]",
        ),
        ({"x": normal()}, ValueError, "x must have shape"),
        ({"x": normal(3, 128).int()}, TypeError, "x must have one of the dtypes"),
        ({"x": make_weight(3, 128, "int8")}, ValueError, "x must be a plain tensor or MXFP4"),
        ({"weight": normal(2, 8, 128)}, ValueError, "weight must have shape"),
        ({"weight": normal(8, 128).float()}, TypeError, "weight must have x's dtype"),
        ({"bias": normal(7)}, ValueError, r"bias must broadcast to the output, \[3, 8\], got \[7\]"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias must be on x's device"),
        ({"epilogue": torch.relu}, TypeError, "epilogue must be made with @tw.epilogue"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype"),
        ({"backend": "cublas"}, ValueError, "backend must be one of"),
        ({"x": normal(3, 128).float(), "backend": "triton"}, ValueError, "needs bfloat16, float16 or MXFP4"),
    ],
)
def test_a_wrong_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        tw.linear(**{"x": normal(3, 128), "weight": make_weight(8, 128, "mxfp4")} | change)
