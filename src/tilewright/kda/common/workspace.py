"""How the GPU backends bound their scratch memory, without knowing any sequence's length.

Each chunk's operands have a place in the *workspace*, given by its chunk index, which
`tilewright.primitives.varlen` defines. A *workspace pass* is a run of chunk indices that fits the budget.
Passes run one after another in the same buffer. The one sequence that crosses a border hands its float32
state over, so a border changes no bit of a sequence that is scanned whole.
"""

from dataclasses import dataclass

from tilewright.kda.problem import KdaProblem
from tilewright.runtime.tensors import cdiv, round_up

SCRATCH_BUDGET = (1 << 30) - (8 << 20)
"""1 GiB, less room for the allocator's rounding."""


@dataclass(frozen=True)
class Workspace:
    chunks: int
    """The chunk indices in the whole call."""
    width: int
    """The chunk indices in one pass; the last pass may have fewer."""
    operand_bytes: int
    """The size of one pass's operands. They start the scratch buffer, and two carried states follow."""
    scratch_bytes: int

    def ranges(self) -> list[tuple[int, int]]:
        return [(first, min(first + self.width, self.chunks)) for first in range(0, self.chunks, self.width)]


def size_class(scratch_bytes: int) -> int:
    """The bytes to allocate: one of four sizes in each octave, within the budget.

    A server's batches differ a little in size, and PyTorch would reserve a new block for each new largest.
    """
    rounded = round_up(scratch_bytes, max((1 << scratch_bytes.bit_length()) // 8, 1))
    return min(rounded, max(scratch_bytes, SCRATCH_BUDGET))


def count_chunks(problem: KdaProblem, block: int) -> int:
    """The chunk indices of a call whose chunks have `block` tokens."""
    if problem.packed:
        return problem.tokens // block + problem.sequences
    return problem.batch * cdiv(problem.tokens, block)


def plan_workspace(problem: KdaProblem, block: int, head_bytes: int, reserved: int = 0) -> Workspace:
    """`head_bytes` holds the operands of one head over `block` tokens. The backend keeps `reserved` more."""
    chunks = count_chunks(problem, block)
    chunk_bytes = problem.value_heads * head_bytes
    carry_bytes = 2 * problem.value_heads * problem.key_dim * problem.value_dim * 4
    if chunks * chunk_bytes <= SCRATCH_BUDGET - reserved:
        return Workspace(chunks, max(chunks, 1), chunks * chunk_bytes, chunks * chunk_bytes)
    widest = max((SCRATCH_BUDGET - reserved - carry_bytes) // chunk_bytes, 1)
    width = cdiv(chunks, cdiv(chunks, widest))
    return Workspace(chunks, width, width * chunk_bytes, width * chunk_bytes + carry_bytes)
