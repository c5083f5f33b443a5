"""One program steps some rows of one head's transposed state through one sequence, all in float32."""

import triton
import triton.language as tl

from tilewright.kda.decode import plan
from tilewright.kda.stages.arguments import Tokens
from tilewright.kda.stages.gates import EPSILON, LIFT, lifted_log_decay, load_beta
from tilewright.kda.stages.sequences import Piece, Sequences, clear_padding, whole_sequence
from tilewright.kda.stages.states import Cells, States, close_state, open_state
from tilewright.kda.stages.strided import Strided, element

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
    """Programs past the last sequence clear the rows that belong to none."""
    PARTS: tl.constexpr = (states.V + VALUE_TILE - 1) // VALUE_TILE
    heads = tokens.heads.to(tl.int32)
    part, rest = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS
    n, head = (rest // heads).to(tl.int64), rest % heads
    value = part * VALUE_TILE + tl.arange(0, VALUE_TILE)
    out, pitch = out + head * states.V, tokens.heads.to(tl.int64) * states.V
    if n < sequences.total:
        piece = whole_sequence(sequences, n)
        out += piece.span.batch * sequences.tokens * pitch
        if piece.present:
            cells = Cells(head, value[:, None], tl.arange(0, KEY_TILE)[None, :])
            state = open_state(states, piece, cells)
            for token in range(piece.span.start, piece.span.end):
                output, state = step(state, tokens, v, piece, token, cells, states.K, states.V)
                tl.store(out + token * pitch + cells.value, output, mask=cells.value < states.V)
            close_state(states, piece, cells, state)
        else:
            for token in range(piece.span.start, piece.span.end):
                tl.store(out + token * pitch + value, 0.0, mask=value < states.V)
    else:
        row = tl.arange(0, PADDING_ROWS)[:, None]
        clear_padding(sequences, out, pitch, n - sequences.total, row, value[None, :], states.V)


@triton.jit
def step(
    state: tl.tensor,
    tokens: Tokens,
    v: Strided,
    piece: Piece,
    token: tl.tensor,
    cells: Cells,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The output is taken from the state before its update, so that no reduction waits for another."""
    batch, head, key, real = piece.span.batch, cells.head, cells.key, cells.key < K
    key_head = head // tokens.group.to(tl.int32)
    q = tl.load(element(tokens.q, batch, token, key_head, key), real, 0.0).to(tl.float32)
    k = tl.load(element(tokens.k, batch, token, key_head, key), real, 0.0).to(tl.float32)
    g = tl.load(element(tokens.gates.g, batch, token, head, key), real, 0.0)
    value = tl.load(element(v, batch, token, head, cells.value), cells.value < V, 0.0).to(tl.float32)
    beta = load_beta(tokens.betas, batch, token, head, piece.present)

    q_factor, k_factor = tokens.scale, 1.0
    if tokens.NORMALIZE:
        q_factor *= tl.rsqrt(row_sums(q * q) + EPSILON)
        k_factor = tl.rsqrt(row_sums(k * k) + EPSILON)
    state *= tl.exp2(lifted_log_decay(tokens.gates, g, head, key, real, K, tl.float32) * (1 / LIFT))
    written = beta * k_factor * (value - k_factor * row_sums(state * k))
    return q_factor * (row_sums(state * q) + row_sums(q * k) * written), state + written * k


@triton.jit
def row_sums(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)
