"""The `triton` backend's launches."""

from functools import partial
from typing import Any

from tilewright.conv.common.arguments import ConvCall
from tilewright.conv.portable.kernel import conv_depthwise, conv_portable
from tilewright.conv.portable.plan import ConvPortablePlan
from tilewright.conv.problem import ConvProblem
from tilewright.primitives.matrices import matrix
from tilewright.runtime.kernel import Kernel, Launch


def list_launches(problem: ConvProblem, plan: ConvPortablePlan) -> list[Launch]:
    call, groups = ConvCall(problem, plan.packing), problem.options.groups
    if plan.block_k == 1:
        kernel = Kernel(conv_depthwise, num_warps=plan.warps, num_stages=1, pdl=plan.pdl)
        product = partial(kernel, MULTIPLIER=problem.out_channels if groups > 1 else 0, UNROLL=plan.stages)
        groups = 1
    else:
        kernel = Kernel(conv_portable, num_warps=plan.warps, num_stages=plan.stages, pdl=plan.pdl)
        arithmetic: dict[str, Any] = {"PRECISION": plan.precision, "WIDEN": plan.widen}
        product = partial(kernel, BLOCK_K=plan.block_k, TRANSPOSED=problem.options.transposed, **arithmetic)
    work = call.work(plan.block_m, plan.block_n, plan.block_k, groups)
    weight = call.packed if plan.packs else call.unpacked()
    args = work.tiles, matrix(call.x), problem.length, weight, work, call.epilogue(groups)
    preparation = call.preparation(groups, plan.pdl, tf32=plan.precision == "tf32", packs=plan.packs)
    return [
        *preparation,
        product(*args, BLOCK_M=plan.block_m, BLOCK_N=plan.block_n, PACKED=plan.packs, PDL=plan.pdl),
    ]
