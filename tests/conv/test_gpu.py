"""What only a GPU can show of convolutions: a vocoder's sizes, graphs, races and compilation."""

import copy

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.support.products import normal
from tests.support.signals import assert_close, convolve, exact, layer, residual_snake

pytestmark = [pytest.mark.backends("conv"), pytest.mark.gpu]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("channels", "taps"), [(96, 7), (192, 7), (192, 1), (256, 7), (768, 7)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_model_sized_layer_is_right_and_repeats_bit_for_bit(kernels, channels, taps, transposed, dtype):
    size = 50_000 if kernels == "short" else 4_000_000
    x, weight, bias = layer(channels, channels, taps, size // channels, dtype, transposed=transposed)
    options = {"transposed": transposed, "stride": 1 + transposed, "padding": taps // 2}
    want, alpha = exact(x, weight, bias, **options), normal(channels, 1)
    skip = normal(*want.mT.shape).mT
    options |= {"epilogue": residual_snake.bind(skip=skip, alpha=alpha), "backend": kernels}
    first = convolve(x, weight, bias, **options)
    for got, expected in zip(first, residual_snake(want, skip.double(), alpha.double()), strict=True):
        assert_close(got, expected)
    assert all(torch.equal(convolve(x, weight, bias, **options)[1], first[1]) for _ in range(30))


def test_a_graph_of_dependent_layers_replays_on_new_inputs_and_weights(kernels):
    """Each kernel starts before the last has ended, and must still see all that it wrote."""
    x, weight, _ = layer(96, 96, 7, 3000, torch.bfloat16)

    def chain(after_each=lambda: None):
        y = x.contiguous()
        for _ in range(20):
            y = tw.conv1d(y, weight, padding=3, backend=kernels)
            after_each()
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain()
    for _ in range(2):
        x.copy_(x.flip(1))
        weight.copy_(weight.flip(0))
        graph.replay()
        assert out.isfinite().all()
        assert torch.equal(out, chain(torch.cuda.synchronize))


@pytest.fixture(scope="module")
def decoders():
    """DAC's 44 kHz decoder: stock in float32, and accelerated in bf16."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = transformers.DacModel(transformers.DacConfig()).decoder.requires_grad_(False)
    return stock, tw.accelerate(copy.deepcopy(stock).bfloat16())


def test_dac_is_as_close_to_float32_as_stock_bf16_is_and_a_new_length_compiles_nothing(decoders):
    from tilewright.runtime import binaries

    stock, ours = decoders
    rival = copy.deepcopy(stock).bfloat16()
    ours(normal(1, 1024, 50))
    compiled = len(binaries._binaries)
    for batch, frames in ((1, 1), (1, 2), (3, 7), (1, 64), (2, 431)):
        latents = normal(batch, 1024, frames)
        want = stock(latents.float())
        assert (ours(latents) - want).norm() <= (rival(latents) - want).norm()
    assert len(binaries._binaries) == compiled


@pytest.mark.large
def test_dac_decodes_ten_minutes(decoders):
    """Its last stages pass 2^31 elements. The end is what the last frames give alone."""
    latents = normal(1, 1024, 51_680)
    end, alone = (decoders[1](x)[..., -20_000:] for x in (latents, latents[..., -100:]))
    assert end.isfinite().all()
    assert torch.equal(end, alone)


@pytest.mark.large
@pytest.mark.parametrize("groups", [1, 96])
def test_past_two_to_the_31_elements_the_end_is_right(groups):
    (tail, weight, bias), alpha = layer(96, 96, 3, 100, torch.bfloat16, batch=1, groups=groups), normal(96, 1)
    x = F.pad(tail.contiguous(), (23_000_000, 0))
    out = tw.conv1d(x, weight, bias, groups=groups, backend="triton")
    assert_close(out[..., -98:], exact(tail, weight, bias, groups=groups))
    assert torch.equal(tw.snake(x, alpha)[..., -100:], tw.snake(tail, alpha))
