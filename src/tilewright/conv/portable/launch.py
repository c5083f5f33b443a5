"""The `triton` backend's launches."""

from functools import partial
from typing import Any

from tilewright.conv.common.arguments import ConvCall
from tilewright.conv.portable.kernel import conv_depthwise, conv_portable
from tilewright.conv.portable.overlap_add import Frames, conv_overlap_add
from tilewright.conv.portable.plan import ConvPortablePlan
from tilewright.conv.problem import ConvProblem
from tilewright.primitives.matrices import matrix
from tilewright.runtime.kernel import Kernel, Launch
from tilewright.runtime.tensors import Buffer, cdiv


def list_launches(problem: ConvProblem, plan: ConvPortablePlan) -> list[Launch]:
    call, groups = ConvCall(problem, plan.packing), problem.options.groups
    if problem.options.transposed and not plan.packs:
        return [*call.preparation(groups, plan.pdl, packs=False), _overlap_add(call, plan)]
    if plan.block_k == 1:
        kernel = Kernel(conv_depthwise, num_warps=plan.warps, num_stages=1, pdl=plan.pdl)
        product = partial(kernel, MULTIPLIER=problem.out_channels if groups > 1 else 0, UNROLL=plan.stages)
        groups = 1
    else:
        kernel = Kernel(conv_portable, num_warps=plan.warps, num_stages=plan.stages, pdl=plan.pdl)
        arithmetic: dict[str, Any] = {"PRECISION": plan.precision, "WIDEN": plan.widen}
        product = partial(kernel, BLOCK_K=plan.block_k, INPUTS_FIRST=plan.packing.inputs_first, **arithmetic)
    work = call.work(plan.block_m, plan.block_n, plan.block_k, groups)
    weight = call.packed if plan.packs else call.unpacked()
    args = work.tiles, matrix(call.x), problem.length, weight, work, call.epilogue(groups)
    preparation = call.preparation(groups, plan.pdl, tf32=plan.precision == "tf32", packs=plan.packs)
    return [
        *preparation,
        product(*args, BLOCK_M=plan.block_m, BLOCK_N=plan.block_n, PACKED=plan.packs, PDL=plan.pdl),
    ]


def _overlap_add(call: ConvCall, plan: ConvPortablePlan) -> Launch:
    problem, options = call.problem, call.problem.options
    work = Frames(
        length=problem.length,
        in_channels=problem.in_channels,
        left=options.left,
        row_tiles=cdiv(
            options.left % options.stride + problem.out_length, options.stride * (plan.block_m - 1)
        ),
        column_tiles=problem.out_channels * problem.taps // plan.block_n,
    )
    weight = Buffer(problem.weight.position, problem.dtype, problem.weight.spec.aligned)
    return Kernel(conv_overlap_add, num_warps=plan.warps, num_stages=plan.stages, pdl=plan.pdl)(
        problem.batch * work.row_tiles * work.column_tiles,
        *(matrix(call.x), weight, call.scales, work, call.epilogue(groups=1)),
        STRIDE=options.stride,
        BLOCK_M=plan.block_m,
        BLOCK_N=plan.block_n,
        BLOCK_K=plan.block_k,
        PRECISION=plan.precision,
        WIDEN=plan.widen,
        NORMED=problem.magnitude is not None,
        PDL=plan.pdl,
    )
