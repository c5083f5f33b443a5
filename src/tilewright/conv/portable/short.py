"""The `short` backend: the portable kernels, planned for the few microseconds of a streaming chunk.

Small tiles spread a layer over the chip. A depthwise, pointwise or upsampling layer reads its weight where it
is, since the launch that packs it would take as long as the product.
"""

import math
from dataclasses import replace

from tilewright.conv.packing import make_packing
from tilewright.conv.portable import plan as portable
from tilewright.conv.portable.plan import ConvPortablePlan
from tilewright.conv.problem import ConvProblem
from tilewright.runtime.device import Device
from tilewright.runtime.dispatch import Backend
from tilewright.runtime.tensors import round_up

MOST_OUTPUTS, MOST_PRODUCTS = 1 << 20, 1 << 29
TILE, DEPTH_BYTES, STAGES = (64, 32), 256, 4
DEPTHWISE_OUTPUTS = 1024
OVERLAP_ADD_TILE = (32, 64)


def decline(problem: ConvProblem, device: Device) -> str | None:
    """Outputs count with their padding, since a decoder's last layer fills one column of each tile."""
    width = problem.out_channels if problem.in_channels == 1 else round_up(problem.out_channels, TILE[1])
    outputs = problem.batch * problem.out_length * problem.options.groups * width
    if (
        outputs > MOST_OUTPUTS
        or outputs * problem.in_channels * problem.taps > MOST_PRODUCTS * problem.phases
    ):
        return f"needs at most {MOST_OUTPUTS} outputs and {MOST_PRODUCTS} multiplications, padding included"
    return portable.decline(problem, device)


def plan(problem: ConvProblem, device: Device) -> ConvPortablePlan:
    usual, forward = portable.plan(problem, device), not problem.options.transposed
    if usual.block_k == 1:
        return replace(usual, block_m=DEPTHWISE_OUTPUTS // usual.block_n, packs=not forward)
    overlaps = _is_overlap_add(problem)
    block_m, block_n = OVERLAP_ADD_TILE if overlaps else TILE
    block_k = max(math.gcd(problem.in_channels, DEPTH_BYTES // problem.dtype.itemsize), usual.block_k)
    packing = make_packing(problem, block_k, block_n, in_place=problem.x.spec.vector_width > 1)
    packs = not ((overlaps or (forward and problem.taps == 1)) and packing.in_channels == problem.in_channels)
    return replace(
        usual,
        block_m=block_m,
        block_n=block_n,
        block_k=block_k,
        warps=4,
        stages=STAGES if device.capability == 90 else usual.stages,
        packing=packing,
        packs=packs,
    )


def _is_overlap_add(problem: ConvProblem) -> bool:
    """Whether this is a vocoder's usual upsampling, with whole channels of a dense weight in each tile."""
    options, taps, block_n = problem.options, problem.taps, OVERLAP_ADD_TILE[1]
    return (
        options.transposed
        and (options.groups, options.dilation, 2 * options.stride) == (1, 1, taps)
        and block_n % taps == 0 == problem.out_channels * taps % block_n
        and problem.weight.spec.strides == (problem.out_channels * taps, taps, 1)
    )


BACKEND = Backend(name="short", decline=decline, plan=plan, launches=portable.BACKEND.launches)
