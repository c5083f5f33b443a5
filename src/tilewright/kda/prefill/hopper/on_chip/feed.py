"""The warpgroup that loads each chunk into a stage, activates its gates, and finds its norms.

q, k and v come by TMA. `cp.async` passes through L1, of which the stages leave less than a chunk.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.decays import activate_tile
from tilewright.kda.intra_chunk.inputs import (
    TokenParameters,
    Window,
    fetch,
    load_betas,
    load_parameters,
    locate,
    locate_betas,
)
from tilewright.kda.intra_chunk.norms import find_norms, norms_in
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form
from tilewright.kda.prefill.hopper.on_chip.stages import (
    Barriers,
    Stages,
    inputs_in,
    raw_gates_in,
    store_gates,
)
from tilewright.kda.prefill.hopper.segments import prefetch_state
from tilewright.kda.prefill.hopper.step import clear_tail, in_bfloat16
from tilewright.kda.prefill.hopper.transfers import load_chunk
from tilewright.kda.prefill.hopper.work_table import Duty, Workers, segment_from
from tilewright.primitives.gluon import barrier, late_zero, pinned
from tilewright.primitives.pipeline import PipelineState, advance, arrive, state_at, wait
from tilewright.primitives.strided import rows_on
from tilewright.primitives.warp_matrices import TILE, WARPS


class InputMaps(NamedTuple):
    """The TMA views that `load_chunk` reads."""

    q: gl.tensor
    k: gl.tensor
    v: gl.tensor


@gluon.jit
def feed_segments(
    stages: Stages,
    barriers: Barriers,
    maps: InputMaps,
    tokens: Tokens,
    states: States,
    workers: Workers,
    duty: Duty,
    form: Form,
) -> None:
    count, step = gl.to_tensor(0), gl.to_tensor(0)
    while step < workers.steps:
        segment = segment_from(workers, duty, step)
        if segment.chunks > 0:
            span = segment.extent.span
            window = Window(span.batch, span.start, segment.rows, segment.head, segment.key_start)
            if segment.extent.done == 0:
                prefetch_state(states, segment.extent.slot, segment.head, WARPS)
            feed_chunks(stages, barriers, maps, tokens, window, count, form)
        step, count = segment.following, count + segment.chunks


@gluon.jit
def feed_chunks(
    stages: Stages,
    barriers: Barriers,
    maps: InputMaps,
    tokens: Tokens,
    window: Window,
    count: gl.tensor,
    form: Form,
) -> None:
    """Each turn of the loop starts to load one chunk, and then works on the one before."""
    gates, betas = (
        locate(tokens.gates.g, window.batch, window.start, window.head),
        locate_betas(tokens, window),
    )
    key_head, first = window.head // tokens.group.to(gl.int32), load_parameters(tokens, window)
    # These loads end here. A wait for them in the loop would also wait for the next beta to come from DRAM.
    log_rate, bias = first.log_rate + late_zero(), first.bias + late_zero()
    previous = state_at(barriers.fed, count + 2 * barriers.fed.shape[0] - 1)
    raw_beta = gl.zeros_like(first.beta)
    for done in range(0, window.rows + CHUNK, CHUNK):
        rows, state = window.rows - done, advance(previous, barriers.fed)
        if rows > 0:
            wait(barriers.scanned, PipelineState(state.stage, 1 - state.phase))
            loaded = barriers.loaded.index(state.stage)
            mbarrier.expect(loaded, 3 * 2 * CHUNK * DIM)
            load_chunk(
                maps.q, window.batch, key_head, window.key_start + done, loaded, stages.q.index(state.stage)
            )
            load_chunk(
                maps.k, window.batch, key_head, window.key_start + done, loaded, stages.w.index(state.stage)
            )
            load_chunk(
                maps.v, window.batch, window.head, window.start + done, loaded, stages.v.index(state.stage)
            )
            fetch(
                raw_gates_in(stages, state.stage),
                rows_on(gates, tokens.gates.g, pinned(done)),
                tokens.gates.g,
                rows,
            )
        async_copy.commit_group()
        next_beta = load_betas(rows_on(betas, tokens.betas.beta, done), rows)
        if done > 0:
            wait(barriers.loaded, previous)
            async_copy.wait_group(1)
            barrier()
            parameters = TokenParameters(log_rate, bias, raw_beta)
            activate_chunk(stages, previous.stage, tokens, parameters, rows + CHUNK, form)
            arrive(barriers.fed, previous)
        previous, raw_beta = state, next_beta


@gluon.jit
def activate_chunk(
    stages: Stages, stage: gl.tensor, tokens: Tokens, parameters: TokenParameters, rows: gl.tensor, form: Form
) -> None:
    inputs, raw = inputs_in(stages, stage), raw_gates_in(stages, stage)
    if rows < CHUNK:
        clear_tail(inputs.q, rows)
        clear_tail(inputs.k, rows)
        clear_tail(stages.v.index(stage), rows)
        barrier()
    first = activate_tile(raw, 0, tokens.gates, parameters, rows)
    second = activate_tile(raw, TILE, tokens.gates, parameters, rows)
    find_norms(norms_in(stages.norms, stage), inputs, tokens, parameters.beta, rows, form.SOLVE_PARTS == 2)
    barrier()
    store_gates(inputs.g, first, second)
    in_bfloat16(stages.v.index(stage))
