"""The stages of shared memory in which a chunk's inputs turn into operands, and its values into outputs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.intra_chunk.inputs import GATES_SHARED, SharedInputs, allocate_gates
from tilewright.kda.intra_chunk.norms import Norms, allocate_norms
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form, OperandTargets
from tilewright.kda.prefill.hopper.operands import FLAT, SWIZZLED, SharedOperands
from tilewright.kda.prefill.hopper.segments import handed_state
from tilewright.primitives.gluon import reinterpret
from tilewright.primitives.pipeline import allocate_barriers
from tilewright.primitives.warp_matrices import RIGHT, TILE, WARPS, renamed

VALUES_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
PACKED = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))
PACKED_SHARED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Stages(NamedTuple):
    """Each field has an axis of stages. The operands overwrite the inputs that they come from."""

    q: gl.shared_memory_descriptor
    w: gl.shared_memory_descriptor
    """First the input k, then the keys decayed since the chunk's start, and last the operand w."""
    k: gl.shared_memory_descriptor
    """First the activated gates, and then the operand k."""
    raw_gates: gl.shared_memory_descriptor
    """Gates of 16 bits land in `k`. Wider ones have two buffers, which take the place of a fifth stage."""
    v: gl.shared_memory_descriptor
    """First v, and then the output."""
    qk: gl.shared_memory_descriptor
    solve: gl.shared_memory_descriptor
    solve_rest: gl.shared_memory_descriptor
    decay: gl.shared_memory_descriptor
    norms: Norms


class Barriers(NamedTuple):
    """For TMA and for each role, the barriers that complete when it has finished with a stage."""

    loaded: gl.shared_memory_descriptor
    fed: gl.shared_memory_descriptor
    decayed: gl.shared_memory_descriptor
    solved: gl.shared_memory_descriptor
    scanned: gl.shared_memory_descriptor
    summed: gl.shared_memory_descriptor
    """This one completes early in the solve, when the one buffer of `Products` is free again."""


@gluon.jit
def allocate_stages(tokens: Tokens) -> Stages:
    GATE: gl.constexpr = tokens.gates.g.data.dtype.element_ty
    STAGES: gl.constexpr = 5 if GATE.primitive_bitwidth == 16 else 4
    k = gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, DIM], SWIZZLED)
    if GATE.primitive_bitwidth == 16:
        raw_gates = reinterpret(k, GATE, [STAGES, CHUNK, DIM], GATES_SHARED)
    else:
        raw_gates = allocate_gates(tokens, [2, CHUNK, DIM])
    return Stages(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, DIM], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, DIM], SWIZZLED),
        k,
        raw_gates,
        gl.allocate_shared_memory(tokens.k.data.dtype.element_ty, [STAGES, CHUNK, DIM], VALUES_SHARED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, CHUNK], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, DIM], FLAT),
        allocate_norms([STAGES, CHUNK]),
    )


@gluon.jit
def allocate_role_barriers(STAGES: gl.constexpr) -> Barriers:
    return Barriers(
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
        allocate_barriers(1, 1),
    )


@gluon.jit
def inputs_in(stages: Stages, stage: gl.tensor) -> SharedInputs:
    """q and k as they were loaded, and the activated gates as `store_gates` packs them."""
    q = reinterpret(stages.q.index(stage), stages.v.dtype, [CHUNK, DIM], SWIZZLED)
    k = reinterpret(stages.w.index(stage), stages.v.dtype, [CHUNK, DIM], SWIZZLED)
    gates = reinterpret(stages.k.index(stage), gl.float16, [WARPS, CHUNK * DIM // WARPS], PACKED_SHARED)
    return SharedInputs(q, k, gates)


@gluon.jit
def raw_gates_in(stages: Stages, stage: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.raw_gates.index(stage % 2 if stages.raw_gates.shape[0] == 2 else stage)


@gluon.jit
def targets_in(stages: Stages, stage: gl.tensor, handed: gl.tensor, worker: gl.tensor) -> OperandTargets:
    """Shared memory has no room for the halfway operands. They go where a split worker would keep its map."""
    halfway = handed_state(handed, worker, DIM + stage * TILE, 0)
    return OperandTargets(
        stages.q.index(stage),
        stages.k.index(stage),
        stages.w.index(stage),
        stages.qk.index(stage),
        stages.solve.index(stage),
        stages.solve_rest.index(stage),
        stages.decay.index(stage),
        halfway.to(gl.pointer_type(gl.bfloat16)),
        halfway + TILE * DIM // 2,
    )


@gluon.jit
def operands_in(stages: Stages, stage: gl.tensor, form: Form) -> SharedOperands:
    solve = [stages.solve.index(stage)]
    if form.SOLVE_PARTS == 2:
        solve = [solve[0], stages.solve_rest.index(stage)]
    q, k, w = stages.q.index(stage), stages.k.index(stage), stages.w.index(stage)
    return SharedOperands(q, k, w, stages.decay.index(stage), stages.qk.index(stage), solve)


@gluon.jit
def store_gates(buffer: gl.shared_memory_descriptor, first: gl.tensor, second: gl.tensor) -> None:
    """Stores two tiles' right operands in the order of their registers, so that every access has 16 bytes."""
    both = gl.join(first, second).reshape(WARPS, 2, 4, 2, 2, 2, 8, 2).permute(0, 7, 4, 6, 2, 5, 1, 3)
    buffer.store(renamed(both.reshape(buffer.shape), PACKED))


@gluon.jit
def load_gates(buffer: gl.shared_memory_descriptor) -> tuple[gl.tensor, gl.tensor]:
    both = buffer.load(PACKED).reshape(WARPS, 2, 2, 8, 4, 2, 2, 2).permute(0, 6, 4, 7, 2, 5, 3, 1)
    first, second = both.reshape(WARPS, TILE, DIM // WARPS, 2).split()
    return renamed(first, RIGHT), renamed(second, RIGHT)
