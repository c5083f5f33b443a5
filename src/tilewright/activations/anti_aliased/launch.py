"""The activation's one launch."""

from tilewright.activations.anti_aliased.kernel import Segments, snake_anti_aliased
from tilewright.activations.anti_aliased.plan import LANES, AntiAliasedPlan
from tilewright.activations.anti_aliased.problem import AntiAliasedProblem
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import Buffer, cdiv


def list_launches(problem: AntiAliasedProblem, plan: AntiAliasedPlan) -> list[Launch]:
    """A program takes the inputs, each dense, and then the output."""
    x, up, down, *parameters = (Buffer(n, y.dtype, y.aligned) for n, y in enumerate(problem.inputs) if y)
    batch, channels, length = problem.inputs.x.shape
    vectors, count = channels // plan.vector, cdiv(length, 6 * plan.rounds - 5)
    segments = Segments(length, vectors, count, plan.rounds, **constants(VECTOR=plan.vector, LANES=LANES))
    tensors = x, up, down, tuple(parameters), Buffer(len(problem.inputs), x.dtype)
    kernel = Kernel(snake_anti_aliased, num_warps=LANES // 32, num_stages=1, pdl=plan.pdl)
    programs = batch * cdiv(vectors * count, LANES)
    return [
        kernel(
            programs, *tensors, segments, LOGSCALE=problem.logscale, FAST_SINE=plan.fast_sine, PDL=plan.pdl
        )
    ]
