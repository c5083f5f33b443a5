"""The `triton` backend's five launches."""

import torch

from tilewright.gemm.common.arguments import operand_arguments
from tilewright.gemm.problem import PLAIN, MatmulOperand
from tilewright.moe.common.arguments import SCRATCH, MoeCall, grouped_work
from tilewright.moe.common.routing import moe_tables
from tilewright.moe.portable.kernel import moe_portable
from tilewright.moe.portable.plan import MoePortablePlan
from tilewright.moe.problem import MoeProblem
from tilewright.runtime.kernel import Kernel, Launch, element_type
from tilewright.runtime.tensors import TensorSpec, View, cdiv


def list_launches(problem: MoeProblem, plan: MoePortablePlan) -> list[Launch]:
    call, layout, dtype = MoeCall(problem, plan.layout), plan.layout, plan.operand_dtypes[1]
    routing, [table] = call.routing(), call.tables([plan.block_m])
    shape = torch.Size((problem.pairs, problem.down.k))
    spec = TensorSpec(shape, (layout.inner_pitch, 1), dtype, problem.device, aligned=True)
    inner = MatmulOperand(PLAIN, View(SCRATCH, spec, offset=layout.inner), None)
    kernel = Kernel(moe_portable, num_warps=plan.warps, num_stages=plan.stages, maxnreg=255)
    products = [
        kernel(
            plan.schedules[n].programs,
            operand_arguments(x),
            operand_arguments(projection.weight),
            routing.sources,
            grouped_work(table, plan.schedules[n]),
            call.epilogue(projection, target),
            cdiv(projection.k, plan.block_k),
            BLOCK_N=plan.block_n,
            BLOCK_K=plan.block_k,
            OPERAND=None if plan.native and n == 0 else element_type(plan.operand_dtypes[n]),
        )
        for n, (x, projection, target) in enumerate(
            [(problem.x, problem.gate_up, call.inner(dtype)), (inner, problem.down, call.outer(dtype))]
        )
    ]
    tables = Kernel(moe_tables, num_warps=4)(1, routing, (table,))
    return [*call.sorts(pdl=False), tables, *products, call.combine(call.outer(dtype), pdl=False)]
