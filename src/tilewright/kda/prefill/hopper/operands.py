"""The operands that preparation hands to the scan.

For a chunk that meets the state `S`, the scan computes

    u = solve @ v + w @ S        what each token writes, given all before it
    o = q @ S + qk @ u
    S = decay * S + k.T @ u

Norms, `scale`, beta and every decay are folded into these, so the scan knows nothing of the gate's form.
"""

from collections.abc import Sequence
from typing import NamedTuple

from triton.experimental.gluon import language as gl

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=2))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
WIDTH = gl.constexpr(64)
"""The value channels in half of a state: the M of one wgmma."""


class SharedOperands(NamedTuple):
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor
    decay: gl.shared_memory_descriptor
    qk: gl.shared_memory_descriptor
    solve: Sequence[gl.shared_memory_descriptor]
    """The solve, in one or two parts. The second holds what rounding took from the first."""
