"""The weight formats. ml_dtypes is the oracle for values; literal bytes pin other libraries' layouts."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.quant import QuantizedTensor, blocks, from_mxfp4, quantize
from tilewright.quant.formats import FORMATS
from tilewright.runtime.tensors import FLOATS

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
LIMITS = {"int8": 127, "int4": 7}

every_format = pytest.mark.parametrize("format", FORMATS)
integer_formats = pytest.mark.parametrize("format", LIMITS)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def u8(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def rows_of_every_size(dtype, k):
    """From below the smallest subnormal of `dtype`, float32 at most, to near its largest value."""
    info = torch.finfo(torch.float32 if dtype == torch.float64 else dtype)
    exponents = torch.linspace(np.log2(info.tiny * info.eps) - 2, np.log2(info.max) - 3, 600)
    return (torch.randn(600, k, dtype=torch.float64) * exponents.double().exp2()[:, None]).to(dtype)


def round_once(exact, dtype):
    """By hand, since the casts of PyTorch and ml_dtypes both pass through float32."""
    info = torch.finfo(dtype)
    ulp = np.ldexp(info.eps, np.frexp(np.maximum(np.abs(exact), info.tiny))[1] - 1)
    return torch.from_numpy(np.rint(exact / ulp) * ulp).to(dtype)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_same(got, want):
    assert got.format == want.format
    assert_equal(got.codes, want.codes)
    assert_equal(got.scales, want.scales)


def assert_matches_ml_dtypes(weight):
    blocks = weight.double().numpy().reshape(-1, 32)
    amax = np.abs(blocks).max(-1, keepdims=True)
    exponent = np.where(amax > 0, np.frexp(amax)[1] - 1 - 2, -127).clip(-127, 127)
    nibbles = np.ldexp(blocks, -exponent).astype(ml_dtypes.float4_e2m1fn).view(np.uint8).ravel()
    got = quantize(weight, "mxfp4")
    np.testing.assert_array_equal(got.scales.flatten(), exponent.ravel() + 127)
    np.testing.assert_array_equal(got.codes.flatten(), nibbles[::2] | nibbles[1::2] << 4)


# Dequantising


@every_dtype
def test_every_mxfp4_byte_at_every_scale_decodes_as_in_ml_dtypes(dtype):
    byte = np.arange(256, dtype=np.uint8)
    elements = np.stack([byte & 15, byte >> 4], -1).ravel().view(ml_dtypes.float4_e2m1fn).astype(float)
    exact = byte.view(ml_dtypes.float8_e8m0fnu).astype(float)[:, None] * elements
    byte = torch.from_numpy(byte)
    got = from_mxfp4(byte.expand(256, 256), byte[:, None].expand(256, 16)).dequantize(dtype)
    assert_equal(got, round_once(exact, dtype))


def test_the_low_nibble_comes_first_and_the_scales_end_in_a_subnormal_and_nan():
    scales = torch.tensor([[127], [0], [255]], dtype=torch.uint8)
    got = from_mxfp4(torch.full((3, 16), 0x21, dtype=torch.uint8), scales).dequantize(torch.bfloat16)
    assert got[:2, :2].tolist() == [[0.5, 1], [2.0**-128, 2.0**-127]]
    assert got[2].isnan().all()


def test_int4_is_packed_as_compressed_tensors_packs_it():
    words = np.array([0x76543210, 0xFEDCBA98] * 16, dtype=np.uint32)  # its pack_to_int32 of -8 to 7
    w = QuantizedTensor("int4", torch.from_numpy(words.view(np.int32)), torch.tensor([1.0, 0.5]))
    assert w.dequantize().tolist() == [*range(-8, 8)] * 8 + [x / 2 for x in range(-8, 8)] * 8


@every_dtype
@pytest.mark.parametrize("scales_dtype", FLOATS[:3], ids=str)
def test_integer_products_are_rounded_once(scales_dtype, dtype):
    near_ties = torch.tensor([1 + 2.0**-8, 1 + 2.0**-11])[:, None] / torch.arange(1, 128)
    scales = torch.cat([near_ties.view(-1, 1).to(scales_dtype), rows_of_every_size(scales_dtype, 1)])
    codes = torch.arange(-128, 128, dtype=torch.int8).expand(len(scales), 256)
    exact = codes.numpy() * scales.double().numpy()
    assert_equal(QuantizedTensor("int8", codes, scales).dequantize(dtype), round_once(exact, dtype))


# Quantising


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_mxfp4_rounds_as_ml_dtypes_at_every_size(dtype):
    assert_matches_ml_dtypes(rows_of_every_size(dtype, 96))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_mxfp4_rounds_every_16_bit_value_as_ml_dtypes(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_matches_ml_dtypes(values[values.isfinite()])
    blocks = values[values.abs() < 8, None].repeat(1, 32)
    blocks[:, 0] = 4
    assert_matches_ml_dtypes(blocks)


@every_dtype
def test_mxfp4_sends_ties_to_even_and_their_neighbours_to_nearest(dtype):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7], dtype=dtype)
    below_eight = torch.full_like(ties, 8).nextafter(ties)
    weight = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2), below_eight])
    want = [0, 1, 1, 2, 2, 4, 4, 6, *E2M1[:8], *E2M1[1:8], 6, *[6] * 8]
    assert quantize(weight, "mxfp4").dequantize().tolist() == want


@integer_formats
@every_dtype
def test_integers_are_the_nearest_multiples_of_the_stored_scale(format, dtype):
    weight = rows_of_every_size(dtype, 256)
    w = quantize(weight, format)
    assert w.scales.dtype == (torch.float32 if dtype == torch.float64 else dtype)
    step = w.scales.double().repeat_interleave(FORMATS[format].group or 256, -1)
    assert ((w.dequantize(torch.float64) - weight.double()).abs() <= step / 2).all()


@integer_formats
@every_dtype
def test_integers_use_their_whole_range(format, dtype):
    w = quantize(torch.randn(64, 128, dtype=dtype), format)
    assert ((w.dequantize(torch.float64) / w.scales).abs().amax(-1) == LIMITS[format]).all()


@every_format
@every_dtype
def test_zeros_stay_zero_and_the_largest_values_stay_finite(format, dtype):
    largest = torch.finfo(dtype).max
    w = quantize(torch.tensor([[0], [largest], [-largest]], dtype=dtype).expand(3, 128), format)
    assert (w.scales[0] == 0).all()
    assert w.dequantize(dtype).isfinite().all()
    assert w.dequantize(dtype).sign().tolist() == [[0] * 128, [1] * 128, [-1] * 128]


@every_format
@every_dtype
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_infinity_makes_its_group_nan_and_no_other(format, dtype, poison):
    weight = torch.randn(3, 256, dtype=dtype)
    want = quantize(weight, format).dequantize()
    weight[1, 5], want[1, : FORMATS[format].group] = poison, torch.nan
    assert_equal(quantize(weight, format).dequantize(), want)


@every_format
@pytest.mark.parametrize("shape", [(128,), (2, 3, 5, 256), (0, 128), (2, 0, 128), (3, 0), (0,)], ids=str)
def test_any_leading_shape_works_and_so_does_an_empty_one(format, shape):
    w = quantize(torch.randn(shape), format)
    assert w.shape == w.dequantize().shape == shape
    assert w.ndim == len(shape)


@every_format
def test_any_strides_work_and_the_weight_is_left_alone(format):
    weight = torch.randn(256, 6, 4, dtype=torch.float64, requires_grad=True).permute(2, 1, 0)[:, ::2, ::2]
    before = weight.detach().contiguous()
    w = quantize(weight, format)
    assert_same(w, quantize(before, format))
    assert_equal(weight.detach(), before)
    assert w.codes.is_contiguous()
    assert not w.dequantize().requires_grad


@every_format
@pytest.mark.parametrize("budget", [1, 512, 2560])
def test_working_in_blocks_bounds_the_temporaries_and_changes_nothing(format, budget, monkeypatch):
    weight, sizes = torch.randn(5, 3, 256).transpose(0, 1), []
    want = quantize(weight, format)
    want_values = want.dequantize()

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if not op.is_view and "empty" not in str(op):
                sizes.extend(x.numel() for x in pytree.tree_leaves(out) if isinstance(x, torch.Tensor))
            return out

    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", budget)
    with RecordSizes():
        got = quantize(weight, format)
        got_values = got.dequantize()
    assert max(sizes) <= max(budget, 256)
    assert_same(got, want)
    assert_equal(got_values, want_values)


@every_format
def test_nothing_reads_contents_on_the_host(format):
    w = quantize(torch.empty(4, 128, device="meta"), format)
    assert w.dequantize(torch.bfloat16).is_meta
    assert quantize(torch.randn(4, 128), format).to("meta").device == w.device


# Checkpoints


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 90), (4, 1), (2, 16, 1), (16, 16), (1,), (0, 2)], ids=str)
@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("torch_dtypes", [False, True])
def test_standard_layouts_are_wrapped_without_a_copy(shape, blocked, torch_dtypes):
    codes, scales = u8(*shape[:-1], shape[-1] * 16), u8(*shape)
    blocks = codes.view(*shape, 16) if blocked else codes
    if torch_dtypes:
        w = from_mxfp4(blocks.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu))
    else:
        w = from_mxfp4(blocks, scales)
    assert_same(w, QuantizedTensor("mxfp4", codes, scales))
    assert (w.codes.data_ptr(), w.scales.data_ptr()) == (codes.data_ptr(), scales.data_ptr())


def test_a_block_that_gguf_wrote_decodes():
    raw = torch.tensor([list(bytes.fromhex("80 7061524334251607 70695a4b3c2d1e0f"))], dtype=torch.uint8)
    assert (from_mxfp4(raw, layout="gguf").dequantize() / 2).tolist() == [E2M1 + E2M1[7::-1] * 2]


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 17), (3, 16), (4, 1), (2,), (0, 2)], ids=str)
def test_every_gguf_form_gives_the_standard_layout(shape):
    nibbles, scales = u8(*shape, 32) & 15, u8(*shape)
    want = from_mxfp4(nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales)
    blocks = nibbles[..., :16] | nibbles[..., 16:] << 4
    raw = torch.cat([scales[..., None], blocks], -1).flatten(-2)
    for args in ((raw,), (blocks, scales), (blocks.flatten(-2), scales)):
        assert_same(from_mxfp4(*args, layout="gguf"), want)


# The container


@every_format
@pytest.mark.parametrize(
    "index", [1, -1, (), ..., None, *np.s_[::2, 2:2], np.s_[1, 1::2], np.s_[..., ::2, :], (0, 1), (1, ...)]
)
def test_indexing_gives_views_of_the_same_values(format, index):
    w = quantize(torch.randn(3, 4, 256), format)
    assert_equal(w[index].dequantize(), w.dequantize()[index])
    for part, whole in ((w[index].codes, w.codes), (w[index].scales, w.scales)):
        assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def test_tensors_and_lists_pick_experts():
    w = quantize(torch.randn(3, 4, 32), "mxfp4")
    for index in (torch.tensor(1), torch.tensor([2, 0]), [2, 0], torch.tensor([True, False, True])):
        assert_equal(w[index].dequantize(), w.dequantize()[index])


@pytest.mark.parametrize("index", [(0, 0), np.s_[:, :64], np.s_[..., :64], np.s_[:, :64, ...], (..., None)])
def test_the_k_axis_cannot_be_indexed(index):
    with pytest.raises(IndexError, match=r"leave the last axis of \[4, 128\] whole"):
        quantize(torch.randn(4, 128), "int8")[index]


def test_the_repr_is_one_short_line():
    w = quantize(torch.randn(4, 64), "mxfp4")
    assert repr(w) == "QuantizedTensor('mxfp4', shape=[4, 64], device='cpu')"


def test_it_is_a_pytree_whose_tensors_are_checked():
    w = quantize(torch.randn(4, 128), "int4")
    assert_same(pytree.tree_map(torch.clone, w), w)
    assert pytree.tree_leaves(pytree.tree_map(torch.numel, w)) == [64, 4]
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(w)] == [".codes", ".scales"]
    with pytest.raises(TypeError, match="codes must"):
        pytree.tree_map(torch.Tensor.half, w)


@every_format
def test_one_compiled_graph_serves_every_number_of_rows(format):
    def round_trip(x, w):
        q = quantize(x, format)
        return q, q[::2].dequantize(torch.bfloat16), w.dequantize()

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    w = quantize(torch.randn(3, 256), format)
    for rows, stance in ((6, "default"), (10, "fail_on_recompile")):
        x = torch.randn(rows, 256)
        with torch.compiler.set_stance(stance):
            got = compiled(x, w)
        assert_equal(pytree.tree_leaves(got), pytree.tree_leaves(round_trip(x, w)))


def test_codes_fit_the_stored_scale_in_a_fused_kernel_too():
    weight = rows_of_every_size(torch.bfloat16, 128)
    torch.compiler.reset()
    assert_same(torch.compile(quantize, fullgraph=True)(weight, "int8"), quantize(weight, "int8"))


# Errors

CODES, SCALES, ONES = u8(4, 32), u8(4, 2), torch.ones(4, 1)
INT8 = CODES.to(torch.int8)
ERRORS = [
    (lambda: quantize(ONES, "fp4"), ValueError, "format must be one of .*'int4'.*, got 'fp4'"),
    (lambda: quantize([1.0], "int8"), TypeError, "weight must be a torch.Tensor, got list"),
    (lambda: quantize(CODES, "int8"), TypeError, "weight must have one of the dtypes .*, got torch.uint8"),
    (lambda: quantize(ONES[0, 0], "int8"), ValueError, "weight must have at least one axis"),
    (lambda: quantize(torch.ones(4, 48), "mxfp4"), ValueError, r"multiple of 32 for mxfp4, got \[4, 48\]"),
    (lambda: quantize(torch.ones(4, 96), "int4"), ValueError, r"multiple of 128 for int4, got \[4, 96\]"),
    (lambda: QuantizedTensor("int8", CODES, ONES), TypeError, "codes must .*int8.*, got torch.uint8"),
    (lambda: QuantizedTensor("int8", INT8, ONES.double()), TypeError, "scales must .*, got torch.float64"),
    (lambda: QuantizedTensor("int8", INT8, ONES[:, 0]), ValueError, r"scales .* = \[4, 1\], got \[4\]"),
    (lambda: QuantizedTensor("int8", INT8, ONES.to("meta")), ValueError, "scales .* cpu, got meta"),
    (lambda: QuantizedTensor("int8", INT8, torch.nn.Parameter(ONES)), ValueError, "scales .* gradient"),
    (lambda: QuantizedTensor("mxfp4", u8(4, 40), SCALES), ValueError, "codes .* of 32 .* K = 80"),
    (lambda: from_mxfp4(CODES, SCALES).dequantize(torch.int8), TypeError, "dtype must .*, got torch.int8"),
    (lambda: from_mxfp4(CODES, SCALES).to(torch.float16), TypeError, "device must .* use dequantize"),
    (lambda: from_mxfp4(CODES), TypeError, 'scales must be a torch.Tensor unless layout is "gguf"'),
    (lambda: from_mxfp4(CODES, SCALES, layout="ggml"), ValueError, "layout must .*, got 'ggml'"),
    (lambda: from_mxfp4(CODES, SCALES.float()), TypeError, "scales must .*, got torch.float32"),
    (lambda: from_mxfp4(CODES.T, SCALES), ValueError, r"\[4, 32\] or .* \[4, 2, 16\] .*, got \[32, 4\]"),
    (lambda: from_mxfp4(CODES, layout="gguf"), ValueError, r"K/32 \* 17\], got \[4, 32\]"),
    (lambda: from_mxfp4(u8(4, 2, 17), layout="gguf"), ValueError, r"ambiguous.*flatten\(-2\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_an_error_names_the_argument_what_came_and_what_was_expected(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("format", ["mxfp4", "int8", "int4"])
def test_torch_load_opens_a_saved_tensor_and_refuses_one_whose_parts_disagree(format, tmp_path):
    weight = quantize(torch.randn(4, 128), format)
    torch.save({"weight": weight}, tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["weight"].dequantize(), weight.dequantize())
    vars(weight)["scales"] = weight.scales[:2]
    torch.save(weight, tmp_path / "broken.pt")
    with pytest.raises(ValueError, match="scales must have shape"):
        torch.load(tmp_path / "broken.pt")


def test_signed_bytes_and_a_files_read_only_arrays_load():
    want = quantize(torch.randn(3, 64), "mxfp4")
    assert_same(from_mxfp4(want.codes.view(torch.int8), want.scales), want)
    assert_same(from_mxfp4(want.codes.numpy(), want.scales.numpy()), want)
    raw = torch.randint(100, 150, (3, 34), dtype=torch.uint8)
    mapped = np.frombuffer(raw.numpy().tobytes(), np.uint8).reshape(3, 34)
    assert_same(from_mxfp4(mapped, layout="gguf"), from_mxfp4(raw, layout="gguf"))


@pytest.mark.parametrize(("rows", "count"), [(200, 10), (128, 4), (32, 16), (1, 1)])
def test_swizzled_scales_load(rows, count):
    """Each scale goes to the offset that NVIDIA's block-scaled layout gives it, as in torchao."""
    want = QuantizedTensor(
        "mxfp4", *(torch.randint(200, (rows, n), dtype=torch.uint8) for n in (16 * count, count))
    )
    row, column = torch.arange(rows)[:, None], torch.arange(count)
    down, across = -(-rows // 128), -(-count // 4)
    offsets = (row // 128 * across + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    swizzled = torch.zeros(32 * down, 16 * across, dtype=torch.uint8)
    swizzled.view(-1)[offsets] = want.scales
    assert_same(from_mxfp4(want.codes, swizzled), want)
