"""Accelerated DAC models that an earlier release pickled name this function."""

from tilewright.integrations.vocoders import _forward

__all__ = ["_forward"]
