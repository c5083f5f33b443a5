"""The experts of transformers' models on `tw.moe`: accelerated, quantised, and from a gpt-oss checkpoint."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.support.cases import DEVICE
from tilewright.integrations.transformers import experts as adapter
from tilewright.integrations.transformers import load_gpt_oss
from tilewright.integrations.transformers.quantized_experts import QuantizedExperts
from tilewright.runtime.accuracy import relative_error

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.transformers

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_experts_per_tok": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
CONFIGS = {
    "mixtral": {"intermediate_size": 96, "num_local_experts": 4, "hidden_act": "gelu_pytorch_tanh"},
    "qwen3_moe": {"moe_intermediate_size": 32, "num_experts": 4},
    "gpt_oss": {"intermediate_size": 96, "num_local_experts": 4},
}
TOKENS = torch.arange(12, device=DEVICE)[None]
BLOCKS = "model.layers.1.mlp.experts.down_proj_blocks"


def stock_model(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            nn.init.normal_(parameter)
    return model.to(DEVICE).eval()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(dtype=torch.bfloat16):
    """Large enough to reach gpt-oss's limits."""
    torch.manual_seed(1)
    ids = torch.rand(9, 4).argsort()[:, :2].to(DEVICE)
    return (5 * torch.randn(9, 64)).to(DEVICE, dtype), ids, torch.rand(9, 2).to(DEVICE, dtype)


def exactly(experts):
    """The stock code's result in float64."""
    (x, ids, weights), experts = routed(), copy.deepcopy(experts).double()
    return type(experts).forward.__wrapped__(experts, x.double(), ids, weights.double())


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(adapter, "moe", lambda *args: seen.append(args) or tw.moe(*args))
    return seen


@torch.no_grad()
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_accelerated_experts_compute_the_models_own_activation(name, calls):
    model = stock_model(name)
    want, weights = exactly(experts_of(model)), copy.deepcopy(model.state_dict())
    experts = experts_of(tw.accelerate(model))
    for layer in (experts, pickle.loads(pickle.dumps(experts))):
        assert relative_error(layer(*routed()), want) < 5e-3
    model(TOKENS)
    assert len(calls) == 2 + 2
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_transposed_weights_keep_the_stock_code():
    with pytest.warns(UserWarning, match="GptOssExperts keeps its stock forward.*load_gpt_oss"):
        tw.accelerate(stock_model("gpt_oss"))


def test_training_and_float32_keep_the_stock_code(calls):
    model = tw.accelerate(stock_model("qwen3_moe"))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert experts_of(model).down_proj.grad.any()
    with torch.no_grad():
        model.float()(TOKENS)
    assert not calls


@pytest.mark.parametrize("activation", [nn.Softplus(), nn.LayerNorm(32)], ids=repr)
def test_an_activation_that_cannot_be_fused_is_left_and_named(activation, caplog):
    model = stock_model("qwen3_moe")
    experts_of(model).act_fn = activation
    with pytest.warns(UserWarning, match="Qwen3MoeExperts keeps its stock forward"):
        tw.accelerate(model)
    tw.quantize_model(model, "int8")
    assert "1 of experts that tw.moe cannot run" in caplog.text
    assert [type(x.mlp.experts) is QuantizedExperts for x in model.model.layers] == [False, True]


@torch.no_grad()
@pytest.mark.parametrize(("format", "group_size"), [("mxfp4", None), ("int8", None), ("int4", 32)])
@pytest.mark.parametrize("name", CONFIGS)
def test_quantised_experts_are_right_and_come_back_with_the_same_bits(name, format, group_size, tmp_path):
    model = stock_model(name)
    stock = experts_of(model).double()
    for weight in adapter.weights_of(stock):
        weight.copy_(tw.quantize(weight.bfloat16(), format, group_size=group_size).dequantize(torch.float64))
    model.model.layers[0].mlp.experts = experts_of(stock_model(name))
    loaded = tw.accelerate(tw.quantize_model(model, format, group_size=group_size))
    assert relative_error(experts_of(model)(*routed()), exactly(stock)) < 5e-3
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size="20KB")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@torch.no_grad()
def test_a_quantised_model_loads_in_another_dtype_and_converts_to_float64(tmp_path):
    tw.quantize_model(stock_model("mixtral"), "int8").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).to(DEVICE)
    assert {x.dtype for x in model.parameters()} == {torch.float32}
    assert relative_error(model(TOKENS).logits, model.double()(TOKENS).logits) < 1e-4


@torch.no_grad()
def test_a_model_that_would_multiply_by_a_weight_itself_calls_the_layer():
    sizes = {"intermediate_size": 32, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
    config = transformers.AutoConfig.for_model("jamba", **SIZES, **sizes, use_mamba_kernels=False)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    want = model(TOKENS).logits
    assert relative_error(tw.quantize_model(model, "int8")(TOKENS).logits, want) < 0.1


def test_a_state_dict_keeps_its_scales_and_names_a_wrong_tensor():
    wide, narrow = (
        experts_of(tw.quantize_model(stock_model("qwen3_moe", x), "int8"))
        for x in (torch.float32, torch.half)
    )
    narrow.load_state_dict(wide.state_dict())
    assert torch.equal(narrow.down_scales, wide.down_scales)
    with pytest.raises(TypeError, match="down_blocks must have one of the dtypes"):
        narrow.load_state_dict(wide.state_dict() | {"down_blocks": wide.down_blocks.byte()})


def test_gradients_pass_through_quantised_experts():
    model = tw.quantize_model(stock_model("qwen3_moe"), "mxfp4")
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.model.layers[0].post_attention_layernorm.weight.grad.any()


@pytest.fixture
def gpt_oss(tmp_path):
    """Writes a checkpoint in OpenAI's layout from random bytes, and returns it as transformers decodes it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = stock_model("gpt_oss").cpu()
    entries = model.state_dict()
    for key in [key for key in entries if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, k, n = entries[key].shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        entries.pop(key).copy_(convert_moe_packed_tensors(blocks, scales))
        entries |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    files.save_file(entries, tmp_path / "model.safetensors", {"format": "pt"})
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return model.to(DEVICE)


@torch.no_grad()
def test_gpt_oss_loads_without_being_dequantised_and_saves_its_own_format(gpt_oss, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(tw.QuantizedTensor, "dequantize")
        model = load_gpt_oss(tmp_path, device_map=DEVICE)
    stored = files.load_file(tmp_path / "model.safetensors", DEVICE)
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0)
    assert relative_error(experts_of(model)(*routed()), exactly(experts_of(gpt_oss))) < 5e-3
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (1, 14)

    model.save_pretrained(again := tmp_path / "again")
    torch.testing.assert_close(files.load_file(again / "model.safetensors", DEVICE), stored, rtol=0, atol=0)
    assert json.loads((again / "config.json").read_text())["quantization_config"] == {"quant_method": "mxfp4"}

    tw.quantize_model(model, "int8").save_pretrained(again)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(again, device_map=DEVICE)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.usefixtures("gpt_oss")
@pytest.mark.parametrize("kept", [0, 3])
def test_a_missing_or_cut_tensor_is_named(tmp_path, kept):
    entries = files.load_file(path := tmp_path / "model.safetensors")
    blocks = entries.pop(BLOCKS)
    files.save_file(entries | ({BLOCKS: blocks[:kept].clone()} if kept else {}), path, {"format": "pt"})
    with pytest.raises((ValueError, RuntimeError), match=f"{BLOCKS}|ignore_mismatched_sizes"):
        load_gpt_oss(tmp_path)


def test_another_checkpoint_is_refused(tmp_path):
    stock_model("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"quant_method mxfp4, got \('gpt_oss', None\)"):
        load_gpt_oss(tmp_path)
