"""`tw.quantize_model`, and its models through `save_pretrained`, `from_pretrained` and PEFT."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.support.cases import DEVICE
from tilewright.runtime.accuracy import relative_error

transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.transformers

SIZES = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": {"intermediate_size": 160, "tie_word_embeddings": True, "attention_bias": True},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
}
TOKENS = torch.arange(20, device=DEVICE)[None]
CODES = "model.layers.0.self_attn.q_proj.weight_codes"


def stock_model(name="llama", dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()


def load(folder, head=transformers.AutoModelForCausalLM, **options):
    return head.from_pretrained(folder, **options).to(DEVICE)


def formats_of(model):
    return {name: x.format for name, x in model.named_modules() if isinstance(x, tw.QuantizedLinear)}


@pytest.fixture
def saved(tmp_path):
    tw.quantize_model(stock_model(), "int8").save_pretrained(tmp_path)
    return tmp_path


@torch.no_grad()
@pytest.mark.parametrize("name", CONFIGS)
def test_all_but_the_head_is_quantised_and_the_model_stays_near(name):
    model = stock_model(name)
    want = model(TOKENS).logits
    assert tw.quantize_model(model, "int8") is model
    assert len(formats_of(model)) == {"llama": 14, "gpt2": 8}[name]
    assert type(model.lm_head) is nn.Linear
    assert 0 < relative_error(model(TOKENS).logits, want) < 2e-2


@torch.no_grad()
@pytest.mark.parametrize("format", ["mxfp4", "int8", "int4"])
@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)], ids=str)
def test_a_model_comes_back_with_the_same_bits_and_can_be_saved_again(name, dtype, format, tmp_path):
    model = loaded = tw.quantize_model(stock_model(name, dtype), format)
    for folder in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(folder, max_shard_size="20KB")
        loaded = load(folder)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_layers_that_one_format_cannot_take_are_named_and_may_take_another(tmp_path, caplog):
    model = tw.quantize_model(stock_model(), "int4")
    assert "2 whose inputs are no multiple of 128, such as model.layers.0.mlp.down_proj" in caplog.text
    tw.quantize_model(model, "int8").save_pretrained(tmp_path)
    assert set(formats_of(model).values()) == {"int4", "int8"}
    assert formats_of(load(tmp_path)) == formats_of(model)


def test_another_head_loads_the_layers_that_it_has(saved):
    base, want = load(saved, transformers.AutoModel), load(saved).model
    assert torch.equal(base(TOKENS).last_hidden_state, want(TOKENS).last_hidden_state)


def test_a_classifier_is_a_head_too():
    model = transformers.AutoModelForSequenceClassification.from_config(stock_model().config)
    assert type(tw.quantize_model(model, "int8").score) is nn.Linear


def test_another_dtype_leaves_the_scales_unrounded(saved):
    narrow, wide = load(saved, dtype=torch.bfloat16), load(saved)
    assert torch.equal(*(x.model.layers[0].mlp.up_proj.weight_scales for x in (narrow, wide)))
    assert narrow(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop(CODES), f"the checkpoint has no {CODES}"),
        (lambda stored: stored.update({CODES: stored[CODES][:, :64].clone()}), "has the sizes|mismatched"),
        (
            lambda stored: stored[CODES.replace("weight_codes", "format_version")].add_(1),
            "format_version is 2",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_its_key(saved, change, message):
    change(stored := files.load_file(saved / "model.safetensors"))
    files.save_file({key: x.clone() for key, x in stored.items()}, saved / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match=message):  # 5.27 finds the wrong shape by itself
        load(saved)


def test_a_later_config_is_refused(saved):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"]["version"] = 2
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="has version 2, but this Tilewright reads 1"):
        load(saved)


@pytest.mark.parametrize("order", ["tilewright, transformers", "transformers.modeling_utils, tilewright"])
def test_importing_tilewright_before_or_after_transformers_is_enough(saved, order):
    model = f"transformers.AutoModelForCausalLM.from_pretrained({str(saved)!r})"
    script = (
        f"import {order}; assert isinstance({model}.model.layers[0].mlp.up_proj, tilewright.QuantizedLinear)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_shared_hooked_and_special_layers_are_left_and_a_reused_one_stays_one(caplog):
    reused, tied, twin, hooked = (nn.Linear(32, 32) for _ in range(4))
    twin.weight = tied.weight
    hooked.register_forward_hook(lambda *_: None)
    model = nn.ModuleList([reused, reused, tied, twin, hooked, nn.MultiheadAttention(32, 2)])
    assert formats_of(tw.quantize_model(model, "mxfp4")) == {"0": "mxfp4"}
    assert model[0] is model[1]
    assert all(x in caplog.text for x in ("2 whose weight is shared", "1 with hooks", "such as 5.out_proj"))


def test_a_model_that_cannot_be_quantised_is_refused_unchanged():
    with pytest.raises(
        ValueError, match=r"no layer that can become int4\. 1 whose inputs are no multiple of 128"
    ):
        tw.quantize_model(nn.Sequential(nn.Linear(96, 8)), "int4")
    model = stock_model()
    model.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(ValueError, match="already quantised, by awq"):
        tw.quantize_model(model, "int8")
    assert not formats_of(model)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_lora_gets_the_gradients_that_it_would_over_the_dequantised_model(saved):
    peft = pytest.importorskip("peft")
    ours, dense = load(saved), stock_model()
    for name in formats_of(ours):
        dense.get_submodule(name).weight.data = ours.get_submodule(name).weight.dequantize()
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    config._register_custom_module({tw.QuantizedLinear: peft.tuners.lora.Linear})
    gradients = []
    for base in (ours, dense):
        torch.manual_seed(0)
        (model := peft.get_peft_model(base, copy.copy(config)))(TOKENS, labels=TOKENS).loss.backward()
        gradients.append({name: x.grad for name, x in model.named_parameters() if x.requires_grad})
    assert len(gradients[0]) == 8
    torch.testing.assert_close(*gradients)
