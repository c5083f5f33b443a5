"""The `hopper` backend's launches: two to four, each of which starts while the one before it ends."""

from dataclasses import replace

from tilewright.conv.common.arguments import ConvCall
from tilewright.conv.hopper.kernel import conv_hopper
from tilewright.conv.hopper.plan import ConvHopperPlan
from tilewright.conv.problem import ConvProblem
from tilewright.primitives.gluon import tensor_map
from tilewright.runtime.device import registers_for
from tilewright.runtime.kernel import Kernel, Launch, TensorMap
from tilewright.runtime.tensors import Buffer


def list_launches(problem: ConvProblem, plan: ConvHopperPlan) -> list[Launch]:
    call, tile, groups = ConvCall(problem, plan.packing), plan.tile, problem.options.groups
    wide_map, narrow_map, *_ = *(_weight_map(call, plan.block_k, width) for width in tile.widths), None
    work = call.work(tile.block_m, sum(tile.widths), plan.block_k, groups)
    registers = registers_for(tile.warpgroups, tile.resident)
    kernel = Kernel(conv_hopper, num_warps=4 * tile.warpgroups, maxnreg=registers, pdl=True)
    args = _input_map(call, plan), wide_map, narrow_map, work, call.epilogue(groups)
    sizes = {"STAGES": plan.stages, "BLOCK_N": sum(tile.widths), "STRIP": tile.strip}
    product = kernel(min(work.tiles, plan.ctas), *args, **sizes, INPUTS_FIRST=plan.packing.inputs_first)
    return [*call.preparation(groups, pdl=True, interleaved=True, tf32=problem.tf32), product]


def _input_map(call: ConvCall, plan: ConvHopperPlan) -> TensorMap:
    x, stride = call.x, call.problem.in_stride
    (batch, length, channels), (plane, pitch, _) = x.spec.shape, x.spec.strides
    base, box = Buffer(x.position, x.spec.dtype, offset=x.offset), (1, plan.tile.block_m, plan.block_k)
    view = tensor_map(base, (batch, length // stride, channels * stride), (plane, pitch * stride, 1), box)
    return replace(view, round_f32_to_tf32=call.problem.tf32)


def _weight_map(call: ConvCall, block_k: int, width: int) -> TensorMap:
    problem, packing = call.problem, call.packing
    order = 1 if packing.inputs_first else -1
    (outer, inner), box = (packing.in_channels, packing.out_channels)[::order], (block_k, width)[::order]
    return tensor_map(call.packed, (problem.taps * problem.options.groups * outer, inner), (inner, 1), box)
