"""The three warpgroups that prepare a worker's chunks: one feeds, one decays and one solves.

Each takes every chunk in turn. So each has its own third of the code in the instruction cache, and only the
registers that its third needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.states import States, snapshot_token
from tilewright.kda.intra_chunk.decays import Products, activate_tile, decay_tiles, take_tile, waiting_keys
from tilewright.kda.intra_chunk.inputs import (
    TokenParameters,
    Window,
    fetch,
    load_betas,
    load_parameters,
    locate,
    locate_betas,
    locate_inputs,
)
from tilewright.kda.intra_chunk.norms import find_norms
from tilewright.kda.intra_chunk.slices import CHUNK, Form
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.kda.prefill.hopper.on_chip.stages import (
    Barriers,
    Stages,
    inputs_in,
    load_gates,
    norms_in,
    raw_gates_in,
    store_gates,
    targets_in,
)
from tilewright.kda.prefill.hopper.segments import prefetch_state, wants_halfway
from tilewright.kda.prefill.hopper.step import in_bfloat16
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, segment_from
from tilewright.primitives.gluon import barrier, pinned
from tilewright.primitives.pipeline import PipelineState, advance, arrive, state_at, wait
from tilewright.primitives.strided import Strided, rows_on
from tilewright.primitives.warp_matrices import TILE, WARPS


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
    """Loads each chunk into a stage, activates its gates, and finds its norms."""
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        if segment.chunks > 0:
            span = segment.extent.span
            window = Window(span.batch, span.start, segment.rows, segment.head, segment.key_start)
            if segment.extent.done == 0:
                prefetch_state(states, segment.extent.slot, segment.head, WARPS)
            feed_chunks(stages, barriers, tokens, v, window, count, form)
        step, count = segment.following, count + segment.chunks


@gluon.jit
def feed_chunks(
    stages: Stages,
    barriers: Barriers,
    tokens: Tokens,
    v: Strided,
    window: Window,
    count: gl.tensor,
    form: Form,
) -> None:
    """Each turn of the loop starts to load one chunk, and then works on the one before."""
    q_at, k_at, g_at = locate_inputs(tokens, window)
    v_at, beta_at = locate(v, window.batch, window.start, window.head), locate_betas(tokens, window)
    parameters, rows = load_parameters(tokens, window), window.rows
    raw_beta = parameters.beta
    while rows > -CHUNK:
        loaded = state_at(barriers.fed, pinned(count) + 2 * barriers.fed.shape[0] - 1)
        done = pinned(window.rows - rows)  # or LLVM carries each of a thread's 17 pointers through the loop
        if rows > 0:
            empty = advance(loaded, barriers.fed)
            wait(barriers.scanned, PipelineState(empty.stage, 1 - empty.phase))
            inputs = inputs_in(stages, empty.stage)
            fetch(raw_gates_in(stages, empty.stage), rows_on(g_at, tokens.gates.g, done), tokens.gates.g, rows)
            fetch(inputs.q, rows_on(q_at, tokens.q, done), tokens.q, rows)
            fetch(inputs.k, rows_on(k_at, tokens.k, done), tokens.k, rows)
            fetch(stages.v.index(empty.stage), rows_on(v_at, v, done), v, rows)
        async_copy.commit_group()
        next_beta = load_betas(rows_on(beta_at, tokens.betas.beta, done), rows)
        if rows < window.rows:
            async_copy.wait_group(1)
            barrier()
            own = TokenParameters(parameters.log_rate, parameters.bias, raw_beta)
            activate_chunk(stages, loaded.stage, tokens, own, rows + CHUNK, form)
            arrive(barriers.fed, loaded)
        raw_beta, rows, count = next_beta, rows - CHUNK, count + 1


@gluon.jit
def activate_chunk(
    stages: Stages, stage: gl.tensor, tokens: Tokens, parameters: TokenParameters, rows: gl.tensor, form: Form
) -> None:
    raw = raw_gates_in(stages, stage)
    inputs = inputs_in(stages, stage)
    first = activate_tile(raw, 0, tokens.gates, parameters, rows)
    second = activate_tile(raw, TILE, tokens.gates, parameters, rows)
    find_norms(norms_in(stages, stage), inputs, tokens, parameters.beta, rows, form.SOLVE_PARTS == 2)
    barrier()
    store_gates(inputs.g, first, second)
    in_bfloat16(stages.v.index(stage))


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
        snapshot = snapshot_token(states, segment.extent)
        for n in range(segment.chunks):
            state, halfway = state_at(barriers.fed, count + n), wants_halfway(states, segment, n, snapshot)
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
            wait(barriers.summed, state_at(barriers.summed, count + n + 1))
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
            arrive(barriers.summed, state_at(barriers.summed, n))
            solve_writes(lower, norms, waiting_keys(targets), targets, form)
            fence_async_shared()
            arrive(barriers.solved, state)
        step, count = segment.following, count + segment.chunks
