"""Fuses the Snakes and residuals of a vocoder that Tilewright does not know.

The model keeps its modules and its state dict. It only lists its layers for `tw.vocoder.run`.
"""

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import tilewright as tw
from tilewright.vocoder import ResidualUnit, SnakeOf


class SnakeBeta(nn.Module):
    """As in Oobleck and BigVGAN: both parameters are logarithms."""

    def __init__(self, channels):
        super().__init__()
        self.alpha, self.beta = (nn.Parameter(0.3 * torch.randn(channels)) for _ in range(2))

    def forward(self, x):
        alpha, beta = self.alpha.exp()[:, None], self.beta.exp()[:, None]
        return x + torch.sin(alpha * x) ** 2 / (beta + 1e-9)


class Unit(nn.Sequential):
    def __init__(self, channels, dilation):
        wide = nn.Conv1d(channels, channels, 7, padding=3 * dilation, dilation=dilation)
        pointwise = nn.Conv1d(channels, channels, 1)
        super().__init__(SnakeBeta(channels), weight_norm(wide), SnakeBeta(channels), weight_norm(pointwise))

    def forward(self, x):
        return x + super().forward(x)


def make_decoder():
    return nn.Sequential(
        nn.Conv1d(32, 128, 7, padding=3),
        SnakeBeta(128),
        weight_norm(nn.ConvTranspose1d(128, 64, 8, stride=4, padding=2)),
        *(Unit(64, dilation) for dilation in (1, 3, 9)),
        SnakeBeta(64),
        nn.Conv1d(64, 1, 7, padding=3),
        nn.Tanh(),
    )


def describe(layer):
    """All that Tilewright needs to be told."""
    if isinstance(layer, SnakeBeta):
        return SnakeOf(layer, logscale=True)
    return ResidualUnit(*map(describe, layer)) if isinstance(layer, Unit) else layer


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    decoder, latents = make_decoder().to(device), torch.randn(1, 32, 500, device=device)
    with torch.no_grad():
        fused, stock = tw.vocoder.run([describe(layer) for layer in decoder], latents), decoder(latents)
    error = (fused - stock).norm() / stock.norm()
    print(f"{list(fused.shape)} on {device}, {error:.1e} from the stock decoder")
    assert error < 5e-3
