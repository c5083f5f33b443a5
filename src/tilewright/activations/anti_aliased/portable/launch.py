"""The activation's one launch."""

from tilewright.activations.anti_aliased.portable.kernel import Segments, snake_anti_aliased
from tilewright.activations.anti_aliased.portable.plan import LANES, AntiAliasedPlan
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import cdiv


def list_launches(problem: AntiAliasedProblem, plan: AntiAliasedPlan) -> list[Launch]:
    batch, channels, length = problem.inputs.x.shape
    vectors, count = channels // plan.vector, cdiv(length, 6 * plan.rounds - 5)
    segments = Segments(length, vectors, count, plan.rounds, **constants(VECTOR=plan.vector, LANES=LANES))
    kernel = Kernel(snake_anti_aliased, num_warps=LANES // 32, num_stages=1, pdl=plan.pdl)
    programs = batch * cdiv(vectors * count, LANES)
    return [
        kernel(
            programs,
            *problem.buffers(),
            segments,
            LOGSCALE=problem.logscale,
            FAST_SINE=plan.fast_sine,
            PDL=plan.pdl,
        )
    ]
