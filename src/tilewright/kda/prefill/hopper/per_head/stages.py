"""The stages of shared memory in which a chunk's q and k wait while its small operands are made."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.intra_chunk.spans import SQUARE
from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.operands import FLAT, SWIZZLED
from tilewright.primitives.gluon import reinterpret
from tilewright.primitives.pipeline import allocate_barriers, state_at

STAGES = gl.constexpr(7)
BARRIERS = gl.constexpr(8)
"""The length of the rings `loaded` and `multiplied`. It is even, so a warp that takes every other chunk sees
all phases of its barriers. One that skipped a phase could mistake the phase before it for its own."""
FACTOR_ROWS = gl.constexpr(plan.FACTOR_BYTES // (2 * CHUNK.value))
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
"""One token in each lane of a lone warp."""
RAW = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
BOTH = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * CHUNK.value, 16]))
"""The layout of a product with the transpose of a stage's `raw`."""


class HeadStages(NamedTuple):
    """The buffers of all stages, each with a leading axis of stages."""

    raw: gl.shared_memory_descriptor
    qk: gl.shared_memory_descriptor
    solve: gl.shared_memory_descriptor
    solve_rest: gl.shared_memory_descriptor
    factors: gl.shared_memory_descriptor
    beta: gl.shared_memory_descriptor
    q_factor: gl.shared_memory_descriptor
    k_factor: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    """The barriers that complete when q and k have arrived, and the gates and beta if they are needed."""
    multiplied: gl.shared_memory_descriptor
    """The barriers that complete when the products' warpgroup has finished with a chunk."""


class HeadStage(NamedTuple):
    """One chunk's buffers. The package's docstring has the equations in which they appear."""

    raw: gl.shared_memory_descriptor
    """The rows of k, and then those of q. One wgmma takes both in the time that it would take either."""
    qk: gl.shared_memory_descriptor
    solve: gl.shared_memory_descriptor
    """First the triangular system, in float16, and then its inverse."""
    solve_rest: gl.shared_memory_descriptor
    """What rounding took from either. Only a chunk that overshoots uses it."""
    factors: gl.shared_memory_descriptor
    """The next five vectors, as the rows of bf16 in which they travel through scratch."""
    recall: gl.shared_memory_descriptor
    read: gl.shared_memory_descriptor
    write: gl.shared_memory_descriptor
    log_decay: gl.shared_memory_descriptor
    """log2 of the decay from the chunk's start through each token."""
    erased: gl.shared_memory_descriptor
    """`beta |k|^2`, the share of the state along its key that the token erases. One part needs none."""
    beta: gl.shared_memory_descriptor
    q_factor: gl.shared_memory_descriptor
    """The inverse of q's norm, times `scale`."""
    k_factor: gl.shared_memory_descriptor


@gluon.jit
def allocate_head_stages(form: Form, STAGES: gl.constexpr, BARRIERS: gl.constexpr) -> HeadStages:
    ROWS: gl.constexpr = form.SOLVE_PARTS * FACTOR_ROWS
    return HeadStages(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, 2 * CHUNK, DIM], RAW),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], FLAT),
        allocate_barriers(BARRIERS, 1),
        allocate_barriers(BARRIERS, 1),
    )


@gluon.jit
def stage_at(stages: HeadStages, count: gl.tensor) -> HeadStage:
    VECTORS: gl.constexpr = stages.factors.shape[1] // 2
    stage = state_at(stages.raw, count).stage
    vectors = reinterpret(stages.factors, gl.float32, [stages.factors.shape[0] * VECTORS, CHUNK], FLAT)
    return HeadStage(
        stages.raw.index(stage),
        stages.qk.index(stage),
        stages.solve.index(stage),
        stages.solve_rest.index(stage),
        stages.factors.index(stage),
        vectors.index(stage * VECTORS),
        vectors.index(stage * VECTORS + 1),
        vectors.index(stage * VECTORS + 2),
        vectors.index(stage * VECTORS + 3),
        vectors.index(stage * VECTORS + 4 % VECTORS),
        stages.beta.index(stage),
        stages.q_factor.index(stage),
        stages.k_factor.index(stage),
    )


@gluon.jit
def by_operand(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Separates a product in the layout `BOTH` into the columns of k and those of q."""
    return x.reshape(x.shape[0], 2, CHUNK).permute(0, 2, 1).split()


@gluon.jit
def as_system(square: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Views the place of a solve as the triangular system, in a layout that can be cut into quadrants."""
    return reinterpret(square, gl.float16, [CHUNK, CHUNK], SQUARE)
