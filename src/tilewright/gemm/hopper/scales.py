"""Fetches the weights' scales. Their rows are too narrow for TMA, so they go straight to registers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.gemm.common.operands import OperandArguments, codes_in_group
from tilewright.primitives.matrices import pointers


class WeightRows(NamedTuple):
    """The rows of the weight that a tile holds."""

    plane: gl.tensor
    channel: gl.tensor
    """A column of indices, from `rows_of_runs`."""


@gluon.jit
def rows_of_runs(RUNS: gl.constexpr) -> gl.tensor:
    """The rows of a tile, as a column in the layout in which `fetch_scales` wants them."""
    return gl.arange(0, RUNS.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, RUNS)))[:, None]


@gluon.jit
def fetch_scales(
    weight: OperandArguments, rows: WeightRows, first_k: gl.tensor, SLICE: gl.constexpr
) -> gl.tensor:
    """The bits of each thread's scale in the slice that starts at `first_k`, as [channels, 4]."""
    k = first_k + SLICE // 4 * gl.arange(0, 4, gl.SliceLayout(0, rows.channel.type.layout))[None, :]
    source = scale_at(weight, rows.plane, rows.channel, k)
    LOAD: gl.constexpr = load_instruction(source.dtype.element_ty.primitive_bitwidth)
    return gl.inline_asm_elementwise(LOAD, "=r,l", [source], gl.int32, False, 1)


@gluon.constexpr_function
def load_instruction(bits: int) -> str:
    """The hint brings a row's later scales to L2. Marked `.nc`, the load would sink to its use."""
    return f"ld.global.L2::256B.u{bits} $0, [$1];"


@gluon.jit
def prefetch_scales(
    weight: OperandArguments,
    first_channel: gl.tensor,
    first_k: gl.tensor,
    end_k: gl.tensor,
    BLOCK_N: gl.constexpr,
) -> None:
    """One warp brings a segment's scales to L2. Its loops stay rolled, since it has few registers.

    `SPAN` elements have at most 64 bytes of scales.
    """
    SPAN: gl.constexpr = 2048 if weight.FORMAT == "mxfp4" else 16 * weight.GROUP
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [1, 1], [1, 0])
    for left in range(first_k, end_k, 4 * SPAN):
        k = gl.minimum(left + SPAN * gl.arange(0, 4, gl.SliceLayout(0, layout))[None, :], end_k - 1)
        for top in range(first_channel, gl.minimum(first_channel + BLOCK_N, weight.rows).to(gl.int32), 8):
            source = scale_at(weight, 0, top + gl.arange(0, 8, gl.SliceLayout(1, layout))[:, None], k)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [source], gl.int32, False, 1)


@gluon.jit
def scale_at(weight: OperandArguments, plane: gl.tensor, channel: gl.tensor, k: gl.tensor) -> gl.tensor:
    """Pointers to scales.

    Past the matrix the nearest stands in, since x is 0 there or the sums are unused.
    """
    last_group = (weight.vectors * weight.VECTOR).to(gl.int32) // codes_in_group(
        weight.FORMAT, weight.GROUP
    ) - 1
    row, group = (
        gl.minimum(channel, weight.rows - 1),
        gl.minimum(k.to(gl.uint32) // weight.GROUP, last_group.to(gl.uint32)),
    )
    return pointers(weight.scales, row, group, plane)
