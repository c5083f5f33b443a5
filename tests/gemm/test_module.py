"""`QuantizedLinear` stands in for `nn.Linear`, and loads a checkpoint rightly or not at all."""

import copy
import itertools

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.support.cases import DEVICE
from tests.support.products import FORMATS, assert_close, make_weight, normal, product

every_format = pytest.mark.parametrize("format", FORMATS[1:])


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("bias", [False, True])
def test_a_module_round_trips_through_safetensors_in_the_standard_layout(format, bias, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    dense = torch.nn.Linear(256, 72, bias, DEVICE)
    module, weight = tw.QuantizedLinear.from_linear(dense, format), tw.quantize(dense.weight, format)
    files.save_file(module.state_dict(), tmp_path / "layer.safetensors")
    stored = files.load_file(tmp_path / "layer.safetensors", DEVICE)
    assert stored.keys() == {"weight_codes", "weight_scales", "format_version", *["bias"] * bias}
    assert stored["format_version"] == 1
    assert torch.equal(stored["weight_codes"], weight.codes)

    loaded = tw.QuantizedLinear(256, 72, bias, DEVICE, torch.bfloat16, format=format)
    loaded.load_state_dict(stored)
    assert torch.equal(loaded.weight_scales, weight.scales)  # not rounded to bf16
    x = normal(9, 256)
    assert_close(loaded(x).detach(), product(x, weight) + (loaded.bias.detach() if bias else 0))


def test_a_layer_loads_its_own_group_size_and_refuses_another():
    stored = tw.QuantizedLinear.from_weight(weight := make_weight(8, 256, "int4:32")).state_dict()
    layer, x = tw.QuantizedLinear(256, 8, False, DEVICE, format="int4", group_size=32), normal(3, 256)
    layer.load_state_dict(stored)
    assert_close(layer(x), product(x, weight))
    with pytest.raises(RuntimeError, match="size mismatch for weight_scales"):
        tw.QuantizedLinear(256, 8, False, DEVICE, format="int4").load_state_dict(stored)
    with pytest.raises(ValueError, match=r"group_size must be one of \[32, 64, 128\] for int4, got 16"):
        tw.QuantizedLinear(256, 8, format="int4", group_size=16)


def test_new_weights_take_effect():
    module, x = tw.QuantizedLinear(128, 72, False, DEVICE), normal(9, 128)
    assert not module(x).any()
    module.load_state_dict(
        tw.QuantizedLinear.from_weight(weight := make_weight(72, 128, "mxfp4")).state_dict()
    )
    assert_close(module(x), product(x, weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": torch.tensor(2)}, ValueError, "format_version is 2, but this Tilewright reads 1"),
        (
            {"weight_codes": torch.ones(8, 64, dtype=torch.int8)},
            TypeError,
            "weight_codes must have one of the dtypes",
        ),
    ],
)
def test_a_foreign_state_dict_is_refused_before_anything_is_overwritten(change, error, message):
    module, other = (
        tw.QuantizedLinear(128, 8, False),
        tw.QuantizedLinear.from_weight(make_weight(8, 128, "mxfp4")),
    )
    with pytest.raises(error, match=message):
        module.load_state_dict(other.cpu().state_dict() | change)
    assert not module.weight_codes.any()
    assert not module.weight_scales.any()


def model_of(format, dtype=torch.float32, device="cpu"):
    """A layer inside a model, so that its keys have a prefix."""
    return nn.ModuleDict({"up": tw.QuantizedLinear(128, 8, False, device, dtype, format=format)})


def stored(format):
    layer = tw.QuantizedLinear.from_weight(make_weight(8, 128, format, torch.float32).to("cpu"))
    return layer.state_dict(prefix="up.")


@every_format
def test_shards_in_any_order_load_as_one_checkpoint_does(format):
    for order in itertools.permutations((want := stored(format)).items()):
        model = model_of(format, torch.bfloat16)
        for key, tensor in order:
            model.load_state_dict({key: tensor}, strict=False)
        torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shard", "error", "key"),
    [
        ({"up.weight_codes": torch.full((8, 128), 200, dtype=torch.uint8)}, TypeError, "codes"),
        ({"up.weight_scales": torch.ones(8, 1, dtype=torch.int32)}, TypeError, "scales"),
        (stored("int8") | {"up.weight_scales": torch.ones(8, 2)}, ValueError, "scales"),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(shard, error, key):
    with pytest.raises(error, match=rf"^up\.weight_{key} must"):
        (model := model_of("int8")).load_state_dict(shard, strict=False)
    torch.testing.assert_close(model.state_dict(), model_of("int8").state_dict())


def as_compressed_tensors(entries, format):
    codes = "weight" if format == "int8" else "weight_packed"
    renamed = {f"up.{codes}": entries["up.weight_codes"], "up.weight_scale": entries["up.weight_scales"]}
    return renamed | ({"up.weight_shape": torch.tensor([8, 128])} if format == "int4" else {})


@every_format
def test_compressed_tensors_checkpoints_load_under_their_own_keys(format):
    checkpoint = as_compressed_tensors(want := stored(format), format)
    checkpoint["up.weight_zero_point"] = torch.zeros(8, 1, dtype=torch.int8)
    keys = list(checkpoint)
    (model := model_of(format)).load_state_dict(checkpoint)
    torch.testing.assert_close(model.state_dict(), want, rtol=0, atol=0)
    assert list(checkpoint) == keys


@pytest.mark.parametrize(
    ("format", "key", "tensor"),
    [
        ("int4", "weight_zero_point", torch.zeros(1, 1, dtype=torch.int32)),  # packed, so each is -8
        ("int8", "weight_zero_point", torch.eye(8, 1, dtype=torch.int8)),
        ("int4", "weight_g_idx", torch.arange(128) % 2),
    ],
)
def test_an_asymmetric_or_reordered_weight_is_refused(format, key, tensor):
    checkpoint = as_compressed_tensors(stored(format), format) | {f"up.{key}": tensor}
    with pytest.raises(ValueError, match=rf"^up\.{key}"):
        (model := model_of(format)).load_state_dict(checkpoint, strict=False)
    assert not model["up"].weight_codes.any()


def test_a_layer_built_on_meta_round_trips_after_to_empty():
    model = model_of("int4", device="meta").to_empty(device="cpu")
    model["up"].format_version.fill_(-7)
    assert model.state_dict()["up.format_version"] == 1
    model.load_state_dict(model.state_dict())


@every_format
def test_the_weight_has_the_dtype_that_a_linear_layers_would(format):
    dense = nn.Linear(128, 8, False, DEVICE)
    layer = tw.QuantizedLinear.from_linear(dense, format)
    for convert in (nn.Module.eval, nn.Module.double, nn.Module.half, nn.Module.bfloat16, nn.Module.float):
        assert convert(layer).weight.dtype == convert(dense).weight.dtype
        x = normal(3, 128, dtype=layer.weight.dtype)
        assert_close(layer(x), product(x, layer.weight), 5e-3)
    assert tw.QuantizedLinear(128, 8, dtype=torch.float64, format=format).weight.dtype == torch.float64


@pytest.mark.parametrize("trains", [False, True])
def test_a_layer_keeps_its_mode_and_whether_its_bias_is_frozen(trains):
    layer = tw.QuantizedLinear.from_linear(nn.Linear(32, 8).requires_grad_(trains).train(trains))
    assert (layer.bias.requires_grad, layer.training) == (trains, trains)


def test_pytorchs_encoder_layer_calls_it_rather_than_its_fast_path():
    stock = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, device=DEVICE).eval()
    ours = copy.deepcopy(stock)
    for name in ("linear1", "linear2"):
        setattr(ours, name, layer := tw.QuantizedLinear.from_linear(getattr(stock, name), "int8"))
        getattr(stock, name).weight.data = layer.weight.dequantize()
    with torch.no_grad():
        x = normal(2, 5, 32, dtype=torch.float32)
        assert_close(ours(x).contiguous(), stock(x))


def test_gpt_2s_transposed_layer_is_taken():
    stock = pytest.importorskip("transformers.pytorch_utils").Conv1D(8, 32).to(DEVICE)
    x = normal(3, 32, dtype=torch.float32)
    assert_close(tw.QuantizedLinear.from_linear(stock, "int8")(x).detach(), stock(x).detach(), 1e-2)
