"""The two warpgroups that turn a fed chunk into operands: one decays, and one solves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewright.kda.common.states import States, snapshot_token
from tilewright.kda.intra_chunk.decays import Products, decay_tiles, take_tile, waiting_keys
from tilewright.kda.intra_chunk.norms import norms_in
from tilewright.kda.intra_chunk.slices import Form
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.kda.prefill.hopper.on_chip.stages import (
    Barriers,
    Stages,
    inputs_in,
    load_gates,
    targets_in,
)
from tilewright.kda.prefill.hopper.segments import wants_halfway
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, segment_from
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pipeline import advance, arrive, first_state, wait
from tilewright.primitives.warp_matrices import TILE


@gluon.jit
def decay_segments(
    stages: Stages,
    barriers: Barriers,
    products: Products,
    states: States,
    handed: gl.tensor,
    workers: Workers,
    duty: Duty,
    form: Form,
) -> None:
    """Folds the decays into q and k, and takes their products within each chunk."""
    spans, step = make_spans(), gl.to_tensor(0)
    state, summed = first_state(False), first_state(True)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        snapshot = snapshot_token(states, segment.extent)
        for n in range(segment.chunks):
            halfway = wants_halfway(states, segment, n, snapshot)
            inputs = inputs_in(stages, state.stage)
            targets = targets_in(stages, state.stage, handed, duty.worker)
            wait(barriers.fed, state)
            first_gates, second_gates = load_gates(inputs.g)
            first = take_tile(inputs, 0, first_gates, spans)
            second = take_tile(inputs, TILE, second_gates, spans)
            barrier()  # the operands overwrite these inputs
            norms = norms_in(stages.norms, state.stage)
            decay_tiles(first, second, norms, products, targets, form, halfway, barriers.summed, summed)
            arrive(barriers.decayed, state)
            state, summed = advance(state, barriers.fed), advance(summed, barriers.summed)
        step = segment.following


@gluon.jit
def solve_segments(
    stages: Stages,
    barriers: Barriers,
    products: Products,
    handed: gl.tensor,
    workers: Workers,
    duty: Duty,
    form: Form,
) -> None:
    """Sums each chunk's products, and inverts its triangular system."""
    lower, state, step = allocate_lower(form), first_state(False), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        for _ in range(segment.chunks):
            norms = norms_in(stages.norms, state.stage)
            targets = targets_in(stages, state.stage, handed, duty.worker)
            wait(barriers.decayed, state)
            sum_products(products, norms, lower, targets, form)
            arrive(barriers.summed, first_state(False))
            solve_writes(lower, norms, waiting_keys(targets), targets, form)
            fence_async_shared()
            arrive(barriers.solved, state)
            state = advance(state, barriers.solved)
        step = segment.following
