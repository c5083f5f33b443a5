"""The `ampere` backend's one launch."""

from tilewright.activations.anti_aliased.ampere.kernel import (
    EDGE,
    EDGE_CHANNELS,
    WalkGrid,
    snake_anti_aliased_mma,
)
from tilewright.activations.anti_aliased.ampere.plan import UNROLL, VECTOR, AntiAliasedAmperePlan
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.primitives.warp_matrices import WARPS
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import cdiv


def list_launches(problem: AntiAliasedProblem, plan: AntiAliasedAmperePlan) -> list[Launch]:
    batch, channels, length = problem.inputs.x.shape
    edges = 2 * EDGE.value * cdiv(channels, EDGE_CHANNELS.value)
    walks = channels // VECTOR * cdiv(length, 8 * (plan.steps - 1))
    programs = edges + cdiv(walks, 8 * WARPS.value)
    grid = WalkGrid(
        length, channels // VECTOR, edges, programs, plan.steps, **constants(VECTOR=VECTOR, UNROLL=UNROLL)
    )
    kernel = Kernel(snake_anti_aliased_mma, num_warps=WARPS.value, maxnreg=plan.registers, pdl=plan.pdl)
    return [kernel(batch * programs, *problem.buffers(), grid, LOGSCALE=problem.logscale, PDL=plan.pdl)]
