"""The three warpgroups that prepare a worker's chunks: one feeds, one decays and one solves.

Each takes every chunk in turn. So each has its own third of the code in the instruction cache, and only the
registers that its third needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.decays import Products, activate_tile, decay_tiles, take_tile
from tilewright.kda.intra_chunk.inputs import (
    Window,
    allocate_gates,
    fetch,
    first_row,
    load_betas,
    load_parameters,
    prefetch_chunk,
)
from tilewright.kda.intra_chunk.norms import find_norms
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form, read_tile
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.kda.prefill.hopper.on_chip.stages import (
    STAGES,
    Barriers,
    Stages,
    inputs_in,
    load_gates,
    norms_in,
    store_gates,
    targets_in,
)
from tilewright.kda.prefill.hopper.segments import prefetch_state, wants_halfway
from tilewright.kda.prefill.hopper.step import in_bfloat16
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, WorkerSegment, segment_from
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pipeline import arrive, state_at, wait
from tilewright.primitives.strided import Strided, rows_on
from tilewright.primitives.warp_matrices import TILE, WARPS, stacked


@gluon.jit
def feed_segments(
    stages: Stages,
    barriers: Barriers,
    tokens: Tokens,
    v: Strided,
    states: States,
    workers: Workers,
    duty: Duty,
    form: Form,
) -> None:
    raw_gates, count, step = allocate_gates(tokens, [CHUNK, DIM]), gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        if segment.chunks > 0:
            feed_chunks(stages, barriers, raw_gates, tokens, v, states, segment, count, form)
        step, count = segment.following, count + segment.chunks


@gluon.jit
def feed_chunks(
    stages: Stages,
    barriers: Barriers,
    raw_gates: gl.shared_memory_descriptor,
    tokens: Tokens,
    v: Strided,
    states: States,
    segment: WorkerSegment,
    count: gl.tensor,
    form: Form,
) -> None:
    """Loads each chunk of a segment into a stage, activates its gates, and finds its norms.

    The raw gates have a buffer of their own and come a chunk early, so their arithmetic hides the other loads.
    Those are prefetched to L2, so that a stage is not held while DRAM answers.
    """
    window = Window(segment.extent.span.batch, segment.extent.span.start, segment.rows, segment.head)
    key_head = window.head // tokens.group.to(gl.int32)
    q_at, k_at, v_at = (
        first_row(tokens.q, window, key_head),
        first_row(tokens.k, window, key_head),
        first_row(v, window, window.head),
    )
    g_at, beta_at = (
        first_row(tokens.gates.g, window, window.head),
        first_row(tokens.betas.beta, window, window.head),
    )
    fetch(raw_gates, g_at, tokens.gates.g, window.rows)
    async_copy.commit_group()
    parameters = load_parameters(tokens, window)
    if segment.extent.done == 0:
        prefetch_state(states, segment.extent.slot, segment.head, WARPS)
    raw_beta, rows = parameters.beta, window.rows
    while rows > 0:
        state = state_at(barriers.fed, count)
        inputs, values = inputs_in(stages, state.stage), stages.v.index(state.stage)
        wait(barriers.scanned, state_at(barriers.scanned, count - STAGES))
        fetch(inputs.q, q_at, tokens.q, rows)
        fetch(inputs.k, k_at, tokens.k, rows)
        fetch(values, v_at, v, rows)
        async_copy.commit_group()
        q_at, k_at, v_at = (
            rows_on(q_at, tokens.q, CHUNK),
            rows_on(k_at, tokens.k, CHUNK),
            rows_on(v_at, v, CHUNK),
        )
        g_at, beta_at = rows_on(g_at, tokens.gates.g, CHUNK), rows_on(beta_at, tokens.betas.beta, CHUNK)
        if rows > CHUNK:
            prefetch_chunk(q_at, tokens.q, rows - CHUNK)
            prefetch_chunk(k_at, tokens.k, rows - CHUNK)
            prefetch_chunk(v_at, v, rows - CHUNK)
        next_beta = load_betas(beta_at, tokens.betas.beta, rows - CHUNK)
        async_copy.wait_group(1)
        barrier()
        first = activate_tile(raw_gates, 0, tokens.gates, parameters, rows)
        store_gates(inputs.g, first, activate_tile(raw_gates, TILE, tokens.gates, parameters, rows))
        barrier()
        if rows > CHUNK:
            fetch(raw_gates, g_at, tokens.gates.g, rows - CHUNK)
        async_copy.commit_group()
        async_copy.wait_group(1)
        barrier()
        find_norms(norms_in(stages, state.stage), inputs, tokens, raw_beta, rows, form.SOLVE_PARTS == 2)
        in_bfloat16(values)
        arrive(barriers.fed, state)
        raw_beta, rows, count = next_beta, rows - CHUNK, count + 1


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
    spans, count, step = make_spans(), gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        for n in range(segment.chunks):
            state, halfway = state_at(barriers.fed, count + n), wants_halfway(states, segment, n)
            inputs, targets = (
                inputs_in(stages, state.stage),
                targets_in(stages, state.stage, handed, duty.worker),
            )
            wait(barriers.fed, state)
            first_gates, second_gates = load_gates(inputs.g)
            first, second = (
                take_tile(inputs, 0, first_gates, spans),
                take_tile(inputs, TILE, second_gates, spans),
            )
            wait(barriers.summed, state_at(barriers.summed, count + n - 1))
            barrier()
            decay_tiles(first, second, norms_in(stages, state.stage), products, targets, form, halfway)
            arrive(barriers.decayed, state)
        step, count = segment.following, count + segment.chunks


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
    lower, count, step = allocate_lower(form), gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        for n in range(count, count + segment.chunks):
            state = state_at(barriers.decayed, n)
            norms, targets = (
                norms_in(stages, state.stage),
                targets_in(stages, state.stage, handed, duty.worker),
            )
            wait(barriers.decayed, state)
            sum_products(products, norms, lower, targets, form)
            arrive(barriers.summed, state)
            keys = stacked(read_tile(targets.w.slice(0, TILE)), read_tile(targets.w.slice(TILE, TILE)))
            solve_writes(lower, norms, keys, targets, form)
            fence_async_shared()
            arrive(barriers.solved, state)
        step, count = segment.following, count + segment.chunks
