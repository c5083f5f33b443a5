"""The `ampere` backend's one launch."""

from tilewright.activations.anti_aliased.ampere.kernel import WarpGrid, snake_anti_aliased_mma
from tilewright.activations.anti_aliased.ampere.plan import AntiAliasedAmperePlan
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import cdiv

WARPS, REGISTERS = 4, 80


def list_launches(problem: AntiAliasedProblem, plan: AntiAliasedAmperePlan) -> list[Launch]:
    batch, channels, length = problem.inputs.x.shape
    programs = cdiv(cdiv(channels, 8 * plan.vector) * cdiv(length, 8 * plan.blocks), WARPS)
    grid = WarpGrid(
        length, channels // plan.vector, programs, **constants(VECTOR=plan.vector, BLOCKS=plan.blocks)
    )
    kernel = Kernel(snake_anti_aliased_mma, num_warps=WARPS, maxnreg=REGISTERS, pdl=plan.pdl)
    return [kernel(batch * programs, *problem.buffers(), grid, LOGSCALE=problem.logscale, PDL=plan.pdl)]
