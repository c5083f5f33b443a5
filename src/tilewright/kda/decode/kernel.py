"""One program steps some rows of one head's transposed state through one sequence, all in float32."""

import triton
import triton.language as tl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import EPSILON, LIFT, lifted_log_decay, load_beta, load_head_gates
from tilewright.kda.common.states import Cells, States, close_state, open_state
from tilewright.kda.decode import plan
from tilewright.primitives.strided import Strided, element
from tilewright.primitives.varlen import Segment, Sequences, clear_padding, whole_sequence

PADDING_ROWS = tl.constexpr(plan.PADDING_ROWS)


@triton.jit
def kda_decode(
    tokens: Tokens,
    v: Strided,
    out: tl.tensor,
    states: States,
    sequences: Sequences,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """Steps through a sequence, with a one-warp program for each sequence, head and tile of values.

    Programs past the last sequence clear the output rows that belong to none.
    """
    PARTS: tl.constexpr = (states.V + VALUE_TILE - 1) // VALUE_TILE
    heads = tokens.heads.to(tl.int32)
    part, rest = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    n, head = (rest // heads).to(tl.int64), rest % heads
    value = part * VALUE_TILE + tl.arange(0, VALUE_TILE)
    out, pitch = out + head * states.V, tokens.heads.to(tl.int64) * states.V
    if n < sequences.total:
        segment = whole_sequence(sequences, n)
        out += segment.span.batch * sequences.tokens * pitch
        if segment.present:
            key = tl.arange(0, KEY_TILE)
            cells = Cells(head, value[:, None], key[None, :])
            state = open_state(states, segment, cells)
            for token in range(segment.span.start, segment.span.end):
                output, state = step(state, tokens, v, segment, token, head, key, value, states.K, states.V)
                tl.store(out + token * pitch + value, output, mask=value < states.V)
            close_state(states, segment, cells, state)
        else:
            for token in range(segment.span.start, segment.span.end):
                tl.store(out + token * pitch + value, 0.0, mask=value < states.V)
    else:
        row = tl.arange(0, PADDING_ROWS)[:, None]
        clear_padding(sequences, out, pitch, n - sequences.total, row, value[None, :], states.V)


@triton.jit
def step(
    state: tl.tensor,
    tokens: Tokens,
    v: Strided,
    segment: Segment,
    token: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The output is taken from the state before its update, so that no reduction waits for another.

    The vectors have one axis. As rows they would impose their layout on the state, and transpose it.
    """
    batch, key_head, real = segment.span.batch, head // tokens.group.to(tl.int32), key < K
    if tokens.gates.PER_HEAD:
        log_decay = load_head_gates(tokens.gates, batch, token, head, True)[None].broadcast_to(key.shape)
    else:
        g = tl.load(element(tokens.gates.g, batch, token, head, key), real, 0.0)
        log_decay = lifted_log_decay(tokens.gates, g, head, key, real, K, tl.float32)
    target = tl.load(element(v, batch, token, head, value), value < V, 0.0).to(tl.float32)
    beta = load_beta(tokens.betas, batch, token, head, segment.present)
    q = tl.load(element(tokens.q, batch, token, key_head, key), real, 0.0).to(tl.float32)
    k = tl.load(element(tokens.k, batch, token, key_head, key), real, 0.0).to(tl.float32)

    q_factor = tokens.scale
    if tokens.NORMALIZE:
        q_factor *= tl.rsqrt(tl.sum(q * q) + EPSILON)
        k *= tl.rsqrt(tl.sum(k * k) + EPSILON)
    decay = tl.exp2(log_decay * (1 / LIFT))
    reader = q * decay
    state_decayed = state * decay[None, :]
    written = beta * (target - tl.sum(state_decayed * k[None, :], 1))
    output = q_factor * (tl.sum(state * reader[None, :], 1) + tl.sum(q * k) * written)
    return output, state_decayed + written[:, None] * k[None, :]
