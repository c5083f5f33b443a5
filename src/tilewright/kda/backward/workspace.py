"""How the backward kernels bound their scratch: the value heads take turns in it, in passes."""

from dataclasses import dataclass

from tilewright.kda.common.workspace import count_chunks
from tilewright.kda.problem import KdaProblem
from tilewright.runtime.tensors import cdiv

SCRATCH_BUDGET = 1 << 30
FEWEST_HEADS = 8
"""The fewest heads in a pass, whatever the budget: the scans of fewer would leave most of a GPU idle."""


@dataclass(frozen=True)
class HeadWorkspace:
    chunks: int
    """The chunk indices of one head. Each has a record in scratch."""
    record_bytes: int
    heads_per_program: int
    """The value heads whose gradients of q and k one program sums. No pass divides them."""
    heads_per_pass: int

    @property
    def records(self) -> int:
        return self.chunks * self.heads_per_pass

    @property
    def scratch_bytes(self) -> int:
        return self.records * self.record_bytes


def plan_passes(problem: KdaProblem, tokens_per_record: int, record_bytes: int) -> HeadWorkspace:
    chunks = count_chunks(problem, tokens_per_record)
    most_heads = max(SCRATCH_BUDGET // (chunks * record_bytes), FEWEST_HEADS)
    together = problem.value_heads // problem.heads if problem.per_head else 1
    groups = problem.value_heads // together
    return HeadWorkspace(
        chunks=chunks,
        record_bytes=record_bytes,
        heads_per_program=together,
        heads_per_pass=together * cdiv(groups, cdiv(groups, max(most_heads // together, 1))),
    )
