"""Fuses the layers of your own vocoder. Only the names in `__all__` are public."""

from tilewright.vocoder.fusion import run
from tilewright.vocoder.layers import ResidualUnit, SnakeOf

__all__ = ["ResidualUnit", "SnakeOf", "run"]
