"""The `hopper` backend's launches: two for each slab."""

import torch
import triton.language as tl

from tilewright.kda.hopper.operands import CHUNK, TILE
from tilewright.kda.hopper.plan import DIM, HopperPlan, row_pitch
from tilewright.kda.hopper.prepare import kda_prepare
from tilewright.kda.hopper.scan import WIDTH, kda_scan
from tilewright.kda.stages.arguments import Call, schedule
from tilewright.runtime.kernel import Kernel, Launch, TensorMap


def list_launches(call: Call, plan: HopperPlan) -> list[Launch]:
    problem, out, scratch = call.problem, call.outputs.out, call.scratch(torch.bfloat16)
    rows = plan.slabs.operand_bytes // (2 * DIM)
    wide = TensorMap(scratch, (rows, DIM), (DIM, 1), (plan.block, DIM), TILE.value)
    small = TensorMap(scratch, (2 * rows, 64), (64, 1), (plan.block // 4, 64), TILE.value)

    matrix, box = (problem.batch * problem.tokens, problem.value_heads * DIM), (plan.block, WIDTH.value)
    v_map = out_map = TensorMap(out, matrix, (matrix[1], 1), box, TILE.value)
    if pitch := row_pitch(problem.specs.v):
        v_map = TensorMap(call.inputs.v, matrix, (pitch, 1), box, TILE.value)

    prepare = Kernel(kda_prepare, num_warps=plan.block // CHUNK.value, maxnreg=128)
    scan = Kernel(kda_scan, num_warps=4, maxnreg=128)
    tokens, sequences, states = call.tokens(), call.sequences(), call.states(call.carry(plan.slabs))
    parts, stages = tl.constexpr(plan.solve_parts), tl.constexpr(plan.stages)
    scanned = (wide, small, v_map, out_map, out, states, sequences, problem.value_heads)
    launches = []
    for slab, blocks, pieces in schedule(problem, plan.slabs):
        launches.append(Launch(prepare, blocks, (wide, small, tokens, sequences, slab, out, parts)))
        launches.append(Launch(scan, pieces * (DIM // WIDTH.value), (*scanned, slab, stages, parts)))
    return launches
