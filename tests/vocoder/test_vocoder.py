"""`tw.vocoder`, `tw.Snake`, and `tw.accelerate` on transformers' DAC."""

import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import tilewright as tw
from tests.support.cases import DEVICE, Recorder
from tests.support.products import normal
from tilewright.conv.api import convolve
from tilewright.conv.problem import ConvInputs
from tilewright.runtime.accuracy import relative_error
from tilewright.vocoder import ResidualUnit, SnakeOf, run


@pytest.fixture(autouse=True)
def full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_close(got, want, tolerance=1e-5):
    assert got.shape == want.shape
    assert relative_error(got, want) <= tolerance


def shake(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module.to(DEVICE)


def count_ops(call):
    with torch.no_grad(), Recorder() as recorder:
        call()
    return [op.__name__.split(".")[0] for op, _ in recorder.calls]


@pytest.mark.memcheck
@pytest.mark.parametrize("backend", ["triton", "short"])
@pytest.mark.parametrize(
    ("transposed", "groups", "taps"),
    [(False, 1, 20), (True, 2, 20), (False, 32, 20), (False, 2, 1), (False, 1, 1), (True, 1, 16)],
)
def test_the_kernels_fold_weight_norm(transposed, groups, taps, backend):
    kind, stride = (nn.ConvTranspose1d, taps // 2) if transposed else (nn.Conv1d, 1)
    conv = kind(32, 96 if groups == 32 else 12, taps, stride, groups=groups)
    conv, x = shake(parametrizations.weight_norm(conv)), normal(1, 32, 30, dtype=torch.float32)
    norm = conv.parametrizations.weight
    inputs = ConvInputs(x, norm.original1, norm.original0, conv.bias)
    assert_close(convolve(inputs, transposed, stride, 0, 0, 1, groups, None, backend), conv(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
@pytest.mark.parametrize("norm", [lambda x: x, nn.utils.weight_norm, parametrizations.weight_norm])
def test_a_vocoder_of_ones_own_is_fused_and_has_the_right_gradients(norm):
    snake = functools.partial(tw.Snake, 8, beta=True, logscale=True)
    unit = [snake(), norm(nn.Conv1d(8, 8, 7, padding=9, dilation=3, groups=8)), snake(), nn.Conv1d(8, 8, 1)]
    head, tail = (
        [tw.Snake(4), norm(nn.ConvTranspose1d(4, 8, 4, 2, 1))],
        [nn.ELU(), nn.Conv1d(8, 1, 3), nn.Tanh()],
    )
    model = shake(nn.ModuleList(nn.Sequential(*part) for part in (head, unit, tail)))
    x, layers = (
        normal(2, 4, 15, dtype=torch.float32),
        [*head, ResidualUnit(*unit), ResidualUnit(*unit), *tail],
    )
    got, hidden = run(layers, x), model[0](x)
    for _ in range(2):
        hidden = hidden + model[1](hidden)
    results = ([y, *torch.autograd.grad(y.sum(), list(model.parameters()))] for y in (got, model[2](hidden)))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-4)
    assert count_ops(lambda: run(layers, x)) == ["snake", *["convolution"] * 6]


class Causal(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(nn.functional.pad(x, (2, 0)), weight, bias)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")
def test_a_layer_that_does_more_than_its_class_says_is_called():
    hooked, logscale = tw.Snake(4), tw.Snake(4, logscale=True)
    hooked.register_forward_hook(lambda module, args, out: 2 * out)
    convs = [Causal(4, 4, 3), nn.utils.weight_norm(nn.Conv1d(4, 4, 1), "bias"), nn.Conv1d(4, 4, 1)]
    convs[2].register_full_backward_pre_hook(lambda module, gradients: (3 * gradients[0],))
    tail = [nn.Conv1d(4, 4, 1), nn.LeakyReLU(inplace=True), nn.Conv1d(4, 4, 1), logscale]
    model = shake(nn.Sequential(*convs, hooked, *tail))
    layers = [*convs, SnakeOf(hooked), *tail[:-1], SnakeOf(logscale), lambda x: x.view(2, -1)]
    x = normal(2, 4, 9, dtype=torch.float32).requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        got, want = ([y, *torch.autograd.grad(y.sum(), x)] for y in (run(layers, x), model(x).flatten(1)))
    for found, expected in zip(got, want, strict=True):
        assert_close(found, expected)


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/own_vocoder.py"), run_name="__main__")
    assert "[1, 1, 2000]" in capsys.readouterr().out


def test_the_module_loads_parameters_of_either_shape():
    snake, saved = tw.Snake(3, beta=True), {"alpha": torch.rand(3), "beta": torch.rand(1, 3, 1)}
    snake.load_state_dict(saved)
    x = torch.randn(3, 5)
    assert torch.equal(snake(x), tw.snake(x, saved["alpha"][:, None], saved["beta"][0]))


def make_dac(weight_norm=False):
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_hidden_size": 16, "decoder_hidden_size": 64, "n_codebooks": 2, "codebook_size": 16}
    model = transformers.DacModel(transformers.DacConfig(downsampling_ratios=[2, 5], **sizes))
    if weight_norm:
        model.apply_weight_norm()
    return shake(model).eval()


def assert_same_codec(model, stock, samples=200):
    audio = normal(2, 1, samples, dtype=torch.float32)
    with torch.no_grad():
        latents = stock.encoder(audio)
        for got, want in ((model.encoder(audio), latents), (model.decoder(latents), stock.decoder(latents))):
            assert got.is_contiguous()
            assert_close(got, want, 1e-4)


@pytest.mark.parametrize("weight_norm", [False, True])
def test_an_accelerated_dac_is_the_same_and_takes_new_weights(weight_norm):
    stock = make_dac(weight_norm)
    model = tw.accelerate(copy.deepcopy(stock))
    assert model.state_dict().keys() == stock.state_dict().keys()
    for samples in (10, 203):
        assert_same_codec(model, stock, samples)
    model.load_state_dict(shake(stock).state_dict())
    assert_same_codec(model, stock)
    twin = copy.deepcopy(model)
    for mine, theirs in zip(twin.parameters(), shake(stock).parameters(), strict=True):
        mine.data.copy_(theirs)
    assert_same_codec(twin, stock)
    assert count_ops(lambda: model(normal(1, 1, 200, dtype=torch.float32))) == ["convolution"] * 32


def test_an_accelerated_dac_keeps_its_gradients_and_its_hooks():
    stock = make_dac()
    model, latents = tw.accelerate(copy.deepcopy(stock)), normal(1, 64, 6, dtype=torch.float32)
    for codec in (model, stock):
        codec.decoder(latents).sum().backward()
        codec.decoder.block[0].res_unit2.register_forward_hook(lambda module, args, out: 2 * out)
        codec.encoder.block[1].res_unit1.snake2.register_forward_hook(lambda module, args, out: -out)
        codec.encoder.conv1.register_forward_pre_hook(lambda module, args: args[0] + 1)
    assert_close(model.decoder.conv1.weight.grad, stock.decoder.conv1.weight.grad)
    assert_same_codec(model, stock)


def test_an_accelerated_dac_compiles_whole():
    model, latents = tw.accelerate(make_dac(weight_norm=True)), normal(1, 64, 6, dtype=torch.float32)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(model.decoder, fullgraph=True, backend="eager")(latents), model.decoder(latents)
        )


def test_an_unknown_vocoder_is_refused_and_unchanged():
    model = nn.Sequential(tw.Snake(4), nn.Conv1d(4, 4, 1))
    with pytest.raises(
        ValueError, match=r"Sequential has no layer that Tilewright knows.*tilewright\.vocoder"
    ):
        tw.accelerate(model)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("flag", ["logscale", "alpha_logscale"])
def test_a_foreign_snake_says_itself_whether_it_is_in_log_scale(flag):
    own, foreign = tw.Snake(4, beta=True, logscale=True).to(DEVICE), nn.Module()
    foreign.alpha, foreign.beta = own.alpha, own.beta
    conv, x = nn.Conv1d(4, 4, 1, device=DEVICE), normal(1, 4, 9, dtype=torch.float32)
    setattr(foreign, flag, True)
    assert torch.equal(run([SnakeOf(foreign), conv, SnakeOf(foreign)], x), run([own, conv, own], x))
    setattr(foreign, flag, False)
    with pytest.raises(ValueError, match=f"logscale=True, but its Module has {flag}=False"):
        run([SnakeOf(foreign, logscale=True)], x)
