"""Which calls the decode kernel takes, and how it runs them."""

from dataclasses import dataclass

from tilewright.kda.portable import plan as portable
from tilewright.kda.problem import Problem
from tilewright.runtime.device import Device

PADDING_ROWS = 16
"""Output rows that one program clears, where they belong to no sequence."""

decline = portable.decline


@dataclass(frozen=True)
class DecodePlan:
    key_tile: int
    value_tile: int
    """Value channels in one program."""
    warps: int


def plan(problem: Problem, device: Device) -> DecodePlan:
    """Decode only streams the state, so programs are small and many."""
    if device.interpreted:
        value_tile = portable.tile_for(problem.value_dim)
    else:
        value_tile = 8 if problem.state_v_first else 16  # a key's values should fill whole sectors
    return DecodePlan(portable.tile_for(problem.key_dim), value_tile, warps=1)
