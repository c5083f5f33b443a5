"""A pipeline: a ring of stages in shared memory, which a producer warp fills while consumers read it.

A kernel keeps its stages and their barriers in arrays with a leading axis of stages. A stage's `full` barrier
completes when it has been filled, and its `empty` barrier when it can be filled again.

Each warp knows its place in the ring by a `PipelineState`. A main loop carries one along with `advance`. A
kernel that looks back by several items, or has rings of several lengths, counts its items and calls
`state_at`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.primitives.gluon import barrier


@gluon.jit
def allocate_stages(tensor_map: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates room for one of the map's blocks in each stage."""
    SHAPE: gl.constexpr = stacked(STAGES, tensor_map.block_shape)
    return gl.allocate_shared_memory(tensor_map.dtype, SHAPE, tensor_map.layout)


@gluon.constexpr_function
def stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


class PipelineState(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor
    """The parity of the lap. A new barrier counts as having completed phase 1."""


@gluon.jit
def first_state(PRODUCER: gl.constexpr) -> PipelineState:
    """A producer starts in phase 1, so that its first lap finds every stage empty."""
    return PipelineState(gl.to_tensor(0), gl.to_tensor(1 if PRODUCER else 0))


@gluon.jit
def advance(state: PipelineState, ring: gl.shared_memory_descriptor) -> PipelineState:
    wraps = state.stage == ring.shape[0] - 1
    return PipelineState(gl.where(wraps, 0, state.stage + 1), state.phase ^ wraps.to(gl.int32))


@gluon.jit
def state_at(ring: gl.shared_memory_descriptor, count: gl.tensor) -> PipelineState:
    """A consumer's state at the `count`-th item. If the ring's length is a power of two, lap -1 has phase 1.

    For any other length this divides, which would cost the main loop of a product up to 6%.
    """
    item = count.to(gl.uint32)
    return PipelineState((item % ring.shape[0]).to(gl.int32), (item // ring.shape[0] % 2).to(gl.int32))


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, state: PipelineState) -> None:
    mbarrier.wait(barriers.index(state.stage), state.phase)


@gluon.jit
def release_previous(empty: gl.shared_memory_descriptor, state: PipelineState, pred: gl.tensor) -> None:
    """Frees the stage before this one. Consumers overlap two items, so they release one late."""
    barrier()  # one thread arrives for all warps
    mbarrier.arrive(empty.index(gl.where(state.stage == 0, empty.shape[0], state.stage) - 1), pred=pred)


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, state: PipelineState) -> None:
    """Signals that all of this partition's warps have finished with a stage."""
    barrier()  # one thread arrives for all warps
    mbarrier.arrive(barriers.index(state.stage))
