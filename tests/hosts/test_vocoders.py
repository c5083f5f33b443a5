"""`tw.accelerate` on each vocoder's own class, with random weights, against the stock model."""

import copy
import functools
import gc
import importlib.util
import logging
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import tilewright as tw
from tests.support.cases import DEVICE
from tests.vocoder.test_vocoder import assert_close, count_ops, full_precision, make_dac, shake  # noqa: F401
from tilewright.bench.vocoder import models as published

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|jit.script).*is deprecated")


def descript():
    """Its package imports a whole audio toolkit, of which the network uses only a base class."""
    toolkit = mock.MagicMock()
    toolkit.ml.BaseModel = toolkit.BaseModel = type("BaseModel", (nn.Module,), {"INTERN": [], "EXTERN": []})
    for name in ("argbind", "audiotools", "audiotools.ml"):
        sys.modules.setdefault(name, toolkit)
    sizes = {"encoder_rates": [2, 4], "decoder_rates": [4, 2], "n_codebooks": 2, "codebook_size": 16}
    return pytest.importorskip("dac").DAC(encoder_dim=4, decoder_dim=16, **sizes)


def snac(attn_window_size=None):
    sizes = {"encoder_rates": [2, 3], "decoder_rates": [3, 2], "codebook_size": 16, "vq_strides": [2, 1]}
    width = 16 if attn_window_size else 4  # its attention has heads of 64
    return pytest.importorskip("snac").SNAC(
        encoder_dim=width, decoder_dim=4 * width, attn_window_size=attn_window_size, **sizes
    )


def oobleck():
    sizes = {"downsampling_ratios": [2, 4], "channel_multiples": [1, 2], "decoder_input_channels": 4}
    return pytest.importorskip("diffusers").AutoencoderOobleck(8, decoder_channels=8, **sizes)


def code2wav():
    models = pytest.importorskip("transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "decoder_dim": 32, "upsample_rates": (3, 2)}
    config = models.Qwen3OmniMoeCode2WavConfig(codebook_size=8, num_quantizers=2, **heads, **sizes)
    return models.Qwen3OmniMoeCode2Wav(config)


def import_bigvgan():
    """Its package imports tools for plots and spectrograms. transformers must not find their mocks."""
    names = {"librosa", "librosa.filters", "matplotlib", "matplotlib.pylab"} - sys.modules.keys()
    sys.modules.update({x: mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(x, None)) for x in names})
    try:
        return pytest.importorskip("bigvgan")
    finally:
        for name in names:
            del sys.modules[name]


def bigvgan(**changes):
    package = import_bigvgan()
    config = {"num_mels": 4, "upsample_initial_channel": 16, "upsample_rates": [4, 2], "resblock": "1"}
    config |= {"upsample_kernel_sizes": [8, 4], "activation": "snakebeta", "snake_logscale": True}
    config |= {"resblock_kernel_sizes": [3, 5], "resblock_dilation_sizes": [[1, 3], [1]]}
    return package.BigVGAN(package.AttrDict(config | changes))


def hift():
    """Loads that one file, since its package imports a whole speech synthesiser."""
    name = "chatterbox.models.s3gen.hifigan"
    if (package := importlib.util.find_spec("chatterbox")) is None:
        pytest.skip("needs chatterbox")
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(
            name, Path(package.origin).parent / "models/s3gen/hifigan.py"
        )
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    branches = {"resblock_kernel_sizes": [3, 5, 7], "resblock_dilation_sizes": [[1, 3], [1], [1]]}
    sizes = {
        "upsample_rates": [3, 2],
        "upsample_kernel_sizes": [7, 4],
        "source_resblock_dilation_sizes": [[1], [3]],
    }
    return sys.modules[name].HiFTGenerator(4, 16, **branches, **sizes)


def xcodec():
    transformers = pytest.importorskip("transformers")
    dac = {
        "encoder_hidden_size": 4,
        "decoder_hidden_size": 16,
        "downsampling_ratios": [2, 5],
        "hidden_size": 16,
    }
    hubert = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.XcodecConfig(
        acoustic_model_config=transformers.DacConfig(**dac),
        semantic_model_config=transformers.HubertConfig(**hubert),
    )
    return transformers.XcodecModel(config).acoustic_decoder


def signal(channels):
    return lambda frames: torch.randn(2, channels, frames, device=DEVICE)


def codes(frames):
    return torch.randint(8, (2, 2, frames), device=DEVICE)


def case(name, build, make_input, frames, convolutions, marker=pytest.mark.vocoders):
    return pytest.param(build, make_input, frames, convolutions, id=name, marks=marker)


NETWORKS = pytest.mark.parametrize(
    ("build", "make_input", "frames", "convolutions"),
    [
        case("descript-encoder", lambda: descript().encoder, signal(1), (8, 83), 16),
        case("descript-decoder", lambda: descript().decoder, signal(16), (1, 7), 16),
        case("snac-encoder", lambda: snac().encoder, signal(1), (6, 61), 16),
        case("snac-decoder", lambda: snac().decoder, signal(16), (1, 7), 19),
        case("snac-attention", lambda: snac(attn_window_size=4).decoder, signal(64), (4,), 19),
        case("oobleck-encoder", lambda: oobleck().encoder, signal(2), (8, 83), 16),
        case("oobleck-decoder", lambda: oobleck().decoder, signal(4), (1, 7), 16),
        case("bigvgan", bigvgan, signal(4), (1, 3), 16),
        case("xcodec", xcodec, signal(16), (1, 7), 16, pytest.mark.transformers),
        case("code2wav", code2wav, codes, (1, 3), 18, pytest.mark.transformers),
    ],
)


@torch.no_grad()
def assert_same(model, stock, x):
    results = []
    for network in (model, stock):
        torch.manual_seed(1)  # for SNAC's noise
        results.append(network(x))
    assert results[0].is_contiguous()
    assert_close(*results, 1e-4)


@NETWORKS
def test_it_is_the_same_and_only_convolutions_remain(build, make_input, frames, convolutions, caplog):
    stock = shake(build()).eval()
    with caplog.at_level(logging.INFO, "tilewright"):
        model = tw.accelerate(shake(build()).eval())
    model.load_state_dict(stock.state_dict())
    for length in frames:
        assert_same(model, stock, make_input(length))
    assert f": {convolutions} of " in caplog.text
    ops = count_ops(lambda: model(make_input(frames[0])))
    assert ops.count("convolution") == convolutions
    assert ops.count("snake") == ("LocalMHA" in repr(model))  # attention has no epilogue


@NETWORKS
@torch.no_grad()
def test_it_compiles_whole(build, make_input, frames, convolutions):
    model = tw.accelerate(shake(build()).eval())
    torch.compiler.reset()
    assert_same(torch.compile(model, fullgraph=True, backend="eager"), model, make_input(frames[0]))


@pytest.mark.gpu
@pytest.mark.vocoders
@pytest.mark.parametrize("name", published.IN_BF16)
@torch.no_grad()
def test_at_its_published_size_it_is_as_close_to_float32_as_stock_bf16_is(name):
    decoder = published.DECODERS[name]
    if decoder.package == "bigvgan":
        import_bigvgan()
    pytest.importorskip(decoder.package)
    torch.manual_seed(0)
    exact = published.build(decoder, DEVICE)
    stock = copy.deepcopy(exact).bfloat16()
    ours = tw.accelerate(copy.deepcopy(stock))
    for frames in (1, 2, 3, 7, 32, 101):
        [x] = published.make_inputs(decoder, frames, DEVICE)
        want, rounded = exact(x), x if decoder.codes else x.bfloat16()
        assert (ours(rounded) - want).norm() <= (stock(rounded) - want).norm(), frames


@pytest.mark.vocoders
def test_descripts_units_crop_when_its_padding_is_off_as_in_compress():
    stock = shake(descript())
    model = tw.accelerate(descript().to(DEVICE))
    model.load_state_dict(stock.state_dict())
    model.padding = stock.padding = False
    assert_same(model.decoder, stock.decoder, signal(16)(40))


@pytest.mark.vocoders
def test_a_hook_inside_a_list_or_a_noise_block_still_runs():
    stock = shake(snac().decoder)
    model = tw.accelerate(copy.deepcopy(stock))
    for decoder in (model, stock):
        first, second = decoder.model[2].block, decoder.model[3].block
        for module in (first[2].linear, first[3].block, second):
            module.register_forward_hook(lambda module, args, out: -out)
    assert_same(model, stock, signal(16)(3))


@pytest.mark.vocoders
@pytest.mark.parametrize(
    ("changes", "fused"),
    [({}, 12), ({"activation": "snake", "use_tanh_at_final": False}, 12), ({"resblock": "2"}, 0)],
    ids=str,
)
def test_bigvgans_activations_are_one_kernel_each_unless_hooked(changes, fused):
    stock = shake(bigvgan(**changes))
    model = tw.accelerate(shake(bigvgan(**changes)))
    model.load_state_dict(stock.state_dict())
    for network in (model, stock):
        network.activation_post.act.register_forward_hook(lambda module, args, out: -out)
    assert_same(model, stock, signal(4)(2))
    assert count_ops(lambda: model(signal(4)(2))).count("anti_aliased_snake") == fused


@pytest.mark.vocoders
def test_hift_is_the_same_and_survives_a_copy():
    stock = shake(hift())
    model = copy.deepcopy(tw.accelerate(hift().to(DEVICE)))
    model.load_state_dict(stock.state_dict())
    for frames in (1, 3):
        source = signal(1)(24 * frames)
        decoders = (functools.partial(x.decode, s=source) for x in (model, stock))
        assert_same(*decoders, signal(4)(frames))
    assert count_ops(lambda: model.decode(x=signal(4)(3), s=source)).count("convolution") == 26


@pytest.mark.transformers
def test_code2wav_calls_a_wrapper_whose_convolution_is_hooked_and_checks_its_codes():
    stock = shake(code2wav()).eval()
    model = tw.accelerate(copy.deepcopy(stock))
    for network in (model, stock):
        for wrapper in (network.decoder[1].block[1], network.decoder[1].block[2].conv1):
            wrapper.conv.register_forward_hook(lambda module, args, out: -out)
    assert_same(lambda x: model(codes=x), stock, codes(2))
    with torch.no_grad(), pytest.raises(ValueError, match=r"codes must be \[B, 2, T\], got \[2, 1, 2\]"):
        model(codes(2)[:, :1])


@pytest.mark.vocoders
def test_changes_between_calls_take_effect():
    stock = shake(snac().decoder)
    model = tw.accelerate(copy.deepcopy(stock))
    changes = [
        lambda x: None,
        lambda x: x.model[2].block[0].alpha.data.mul_(2),
        lambda x: setattr(x.model[2].block[0], "alpha", nn.Parameter(x.model[2].block[0].alpha + 1)),
        lambda x: x.model[2].block[3].register_forward_hook(lambda module, args, out: -out),
        lambda x: setattr(x.model[0], "padding", (5,)),
        lambda x: x.model.__setitem__(-1, nn.ELU(0.5)),
        lambda x: setattr(x.model[-1], "alpha", 2.0),
    ]
    for change in changes:
        change(model), change(stock)
        assert_same(model, stock, signal(16)(3))


@NETWORKS
@torch.no_grad()
def test_a_model_that_has_run_is_freed_at_once(build, make_input, frames, convolutions):
    model = tw.accelerate(shake(build()).eval())
    model(make_input(frames[0]))
    alive = weakref.ref(model)
    del model
    assert alive() is None


@torch.no_grad()
def test_a_copy_of_a_model_that_has_run_is_its_own_and_a_cycle_is_collected():
    model, x = tw.accelerate(make_dac()).decoder, signal(make_dac().config.hidden_size)(2)
    want, other = model(x), copy.deepcopy(model)
    other.conv2.bias += 1
    assert torch.equal(model(x), want)
    assert not torch.equal(other(x), want)
    vars(model)["owner"] = [model]
    model(x)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_it_warns_when_it_fuses_little(caplog):
    model = make_dac()
    for block in model.decoder.block:
        block.register_forward_hook(lambda *_: None)
    tw.accelerate(model)
    [warning] = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    assert "decoder: 2 of 16 convolutions are fused. The rest, such as block.0.conv_t1" in warning
