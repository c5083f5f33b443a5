"""Which calls the decode kernel takes, and how it runs them."""

from dataclasses import dataclass

from tilewright.kda.common import limits
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend

PADDING_ROWS = 16
"""Output rows that one program clears, where they belong to no sequence."""


@dataclass(frozen=True)
class DecodePlan:
    key_tile: int
    value_tile: int
    """Value channels in one program."""
    registers: int | None
    """A cap for each thread of a program's one warp."""
    scratch_bytes = 0


def plan(problem: KdaProblem, device: Device) -> DecodePlan:
    """Decode only streams the state, so programs are small and many."""
    if device.interpreted:
        value_tile = limits.tile_for(problem.value_dim)
    else:
        value_tile = 8 if problem.state_v_first else 16  # a key's values should fill whole sectors
    key_tile = limits.tile_for(problem.key_dim)
    # On an H100 this keeps 25 small programs resident instead of 21, which is 1.4% faster at batch 32.
    registers = 80 if device.capability == 90 and key_tile * value_tile <= 1024 else None
    return DecodePlan(key_tile, value_tile, registers)


BACKEND = Backend(name="triton", decline=limits.decline, plan=plan, launches="tilewright.kda.decode.launch")
