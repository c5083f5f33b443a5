"""The two kernels that prepare chunks for the scans, one for each kind of gate.

A block's second chunk may have no rows. It is prepared all the same, as a step that changes nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.backward.activation_gradients import through_gate
from tilewright.kda.backward.arguments import Heads, rows_of_record
from tilewright.kda.backward.hopper.factors import (
    BLOCK,
    GATE_SLOPE,
    K_READ,
    LOG_DECAY,
    Q_READ,
    RATE_SLOPE,
    factors_of_chunk,
    store_token_factors,
)
from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import (
    LIFT,
    Gates,
    activate_betas,
    activate_gates,
    load_bias,
    load_log_rate,
    rate_of,
)
from tilewright.kda.intra_chunk.inputs import TOKENS, Window
from tilewright.kda.intra_chunk.lone import load_lone_chunk, prepare_chunk
from tilewright.kda.intra_chunk.slices import CHUNK, store_square
from tilewright.kda.prefill.hopper.per_head.gates import plus
from tilewright.kda.prefill.hopper.per_head.load import load_raw
from tilewright.kda.prefill.hopper.per_head.prepare import take_products
from tilewright.kda.prefill.hopper.per_head.squares import (
    decays_between,
    diagonal_of,
    inverse_norms,
    store_factors,
    store_inverse,
    store_system,
)
from tilewright.kda.prefill.hopper.per_head.stages import LANES, HeadStage, allocate_head_stages, stage_at
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch, targets_at
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pipeline import state_at, wait
from tilewright.primitives.strided import element, rows_on
from tilewright.primitives.varlen import Sequences


@gluon.jit
def kda_hopper_backward_prepare(
    scratch: Scratch, factors: gl.tensor, tokens: Tokens, sequences: Sequences, heads: Heads
) -> None:
    """Stores the forward scan's operands, with a CTA of four warps for each chunk of each record."""
    window, exists = own_window(sequences, heads)
    if exists:
        index, chunk = gl.program_id(0).to(gl.int64), load_lone_chunk(tokens, window, scratch.form)
        norms = chunk.norms
        k_factor = norms.k_factor.load(TOKENS)
        signed_root, root = store_token_factors(
            factors_of_chunk(factors, index, TOKENS),
            tokens.betas,
            chunk.parameters.beta,
            norms.beta.load(TOKENS),
            norms.q_factor.load(TOKENS),
            k_factor,
        )
        norms.beta.store(signed_root)
        norms.loss.store(signed_root * -1.0 * k_factor)
        norms.k_factor.store(root * k_factor)
        prepare_chunk(chunk, tokens, targets_at(scratch, index, index), scratch.form)


@gluon.jit
def kda_hopper_backward_per_head_prepare(
    q_map: gl.tensor,
    k_map: gl.tensor,
    scratch: Scratch,
    factors: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    heads: Heads,
) -> None:
    """Stores the squares and vectors of the scan on raw keys, with one warp for each chunk of each record."""
    stages, zero = allocate_head_stages(scratch.form, 1, 1), gl.to_tensor(0)
    window, exists = own_window(sequences, heads)
    if exists:
        index, stage = gl.program_id(0).to(gl.int64), stage_at(stages, zero)
        key_head = window.head // tokens.group.to(gl.int32)
        load_raw(q_map, k_map, window.batch.to(gl.int32), key_head, window.start.to(gl.int32), stages, zero)
        token, target = gl.arange(0, CHUNK, LANES), factors_of_chunk(factors, index, LANES)
        betas = element(tokens.betas.beta, window.batch, window.start + token, window.head, 0)
        raw_beta = gl.load(betas, token < window.rows, 0.0)
        decay = sum_gates(stage, tokens.gates, window, target)

        wait(stages.loaded, state_at(stages.loaded, zero))
        q_factor, k_factor = set_up_head(stage, tokens, scratch, target, raw_beta, window.rows)
        gl.store(target + Q_READ, q_factor * decay)
        gl.store(target + K_READ, k_factor * -1.0 * decay)
        store_inverse(stage, scratch.form.SOLVE_PARTS)
        store_image(scratch, index, stage)


@gluon.jit
def own_window(sequences: Sequences, heads: Heads) -> tuple[Window, gl.tensor]:
    """This CTA's chunk, and whether its block has any rows."""
    block, head = rows_of_record(sequences, heads, gl.program_id(0) // 2, BLOCK)
    start = block.start + gl.program_id(0) % 2 * CHUNK
    rows = (block.end - start).to(gl.int32)
    return Window(block.batch, start, rows, head.to(gl.int32), start), block.start < block.end


@gluon.jit
def sum_gates(stage: HeadStage, gates: Gates, window: Window, target: gl.tensor) -> gl.tensor:
    """Stores all that depends on the gates alone, and returns the decay since the block's start."""
    token, is_second = gl.arange(0, CHUNK, LANES), gl.program_id(0) % 2 == 1
    source, live = element(gates.g, window.batch, window.start + token, window.head, 0), token < window.rows
    was_live = is_second & (token < window.rows + CHUNK)
    g, before = gl.load(source, live, 0.0), gl.load(rows_on(source, gates.g, -CHUNK), was_live, 0.0)
    rate, bias = rate_of(load_log_rate(gates, window.head)), load_bias(gates, window.head, 0, 1)
    lifted = activate_gates(gates, g, rate, bias, live, gl.float32)
    in_chunk = gl.associative_scan(lifted * (1 / LIFT), 0, plus)
    stage.log_decay.store(in_chunk)

    in_block = in_chunk + gl.sum(activate_gates(gates, before, rate, bias, was_live, gl.float32), 0) / LIFT
    gate_slope, rate_slope = through_gate(gates, g, rate, bias, live, lifted, gl.full_like(lifted, 1.0))
    gl.store(target + LOG_DECAY, in_block)
    gl.store(target + GATE_SLOPE, gate_slope)
    gl.store(target + RATE_SLOPE, rate_slope)
    return gl.exp2(in_block)


@gluon.jit
def set_up_head(
    stage: HeadStage,
    tokens: Tokens,
    scratch: Scratch,
    target: gl.tensor,
    raw_beta: gl.tensor,
    rows: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """Fills the stage, up to the system that is still to be inverted, and returns the factors of q and k."""
    qq, qk, kk = take_products(stage.raw, rows)
    PAIRS: gl.constexpr = qk.type.layout
    q_factor, k_factor = inverse_norms(tokens, (diagonal_of(qq), diagonal_of(kk)))
    stage.q_factor.store(q_factor)
    stage.k_factor.store(k_factor)
    barrier()
    store_factors(stage)

    beta = activate_betas(tokens.betas, raw_beta, gl.arange(0, CHUNK, LANES) < rows)
    by_lane = stage.q_factor.load(LANES), stage.k_factor.load(LANES)
    signed_root, root = store_token_factors(target, tokens.betas, raw_beta, beta, by_lane[0], by_lane[1])
    stage.beta.store(signed_root)
    stage.k_factor.store(root * by_lane[1])
    barrier()
    loss = stage.beta.load(k_factor.type.layout) * -1.0 * k_factor
    store_system(stage, scratch.form, (qk, kk), decays_between(stage, PAIRS), q_factor, loss)
    return by_lane


@gluon.jit
def store_image(scratch: Scratch, index: gl.tensor, stage: HeadStage) -> None:
    """Stores the end of a streamed chunk's image: the squares, and four vectors in the place of the decay."""
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [1, 1], [1, 0])
    squares, buffers = (
        (stage.qk, stage.solve, stage.solve_rest),
        (stage.recall, stage.read, stage.write, stage.log_decay),
    )
    start = (scratch.data + index * scratch.CHUNK_BYTES).to(gl.pointer_type(gl.bfloat16))
    for n in gl.static_range(1 + scratch.form.SOLVE_PARTS):
        store_square(start + n * CHUNK * CHUNK, squares[n].load(ROWS), 0)
    vectors = (start + (1 + scratch.form.SOLVE_PARTS) * CHUNK * CHUNK).to(gl.pointer_type(gl.float32))
    for n in gl.static_range(len(buffers)):
        gl.store(vectors + gl.arange(n * CHUNK, (n + 1) * CHUNK, LANES), buffers[n].load(LANES))
