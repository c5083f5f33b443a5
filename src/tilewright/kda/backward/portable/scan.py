"""The two recurrences. One program carries some rows of one head's transposed state, or of its gradient.

Everything is transposed, so that what a step computes is always the left operand of the next product,
and stays in registers.
"""

import triton
import triton.language as tl

from tilewright.kda.backward.arguments import Heads
from tilewright.kda.backward.portable.records import CHUNK, BackwardTiles, Record, record_at
from tilewright.kda.common.rows import load_rows
from tilewright.kda.common.states import Cells, States, close_state, open_state
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Segment, Sequences, Span, whole_sequence


@triton.jit
def kda_backward_recompute_states(
    scratch: tl.tensor, sequences: Sequences, heads: Heads, tiles: BackwardTiles, v: Strided, states: States
) -> None:
    """Recomputes `state` and `r`, first chunk to last, for each sequence, head and tile of values."""
    OPERAND: tl.constexpr = scratch.dtype.element_ty
    pdl_launch_dependents(tiles.PDL)
    segment, cells = own_cells(sequences, heads, tiles)
    token, row = tl.arange(0, CHUNK)[None, :], tl.arange(0, CHUNK)[:, None]
    state = open_state(states, segment, cells)
    for n in tl.range(tl.cdiv(segment.length, CHUNK).to(tl.int32), num_stages=tiles.SCAN_STAGES):
        chunk, record = nth_chunk(scratch, segment.span, n, heads, cells.head, tiles)
        held = state.to(OPERAND)
        tl.store(record.state + cells.value * tiles.KEY_TILE + cells.key, held)
        y = load_rows(v, chunk, cells.head, token, cells.value, tiles.V).to(tl.float32)
        w = tl.load(record.w + row * tiles.KEY_TILE + cells.key)
        y = tl.dot(held, tl.trans(w), y, input_precision=tiles.PRECISION)
        r, u = apply_solve(y, record, token * CHUNK + row, tiles)
        tl.store(record.r + token * tiles.PADDED_V + cells.value, r)
        k = tl.load(record.k + row * tiles.KEY_TILE + cells.key)
        state = tl.dot(u, k, state * tl.load(record.decay + cells.key), input_precision=tiles.PRECISION)


@triton.jit
def kda_backward_state_gradients(
    scratch: tl.tensor,
    sequences: Sequences,
    heads: Heads,
    tiles: BackwardTiles,
    d_out: Strided,
    d_states: States,
) -> None:
    """Computes `d_state` and `du`, last chunk to first, for each sequence, head and tile of values.

    With PDL it reads its operands before it waits. That is ordered: the kernel before it is an ordinary
    launch, which starts only once preparation has completed, and writes nothing that this one reads.
    """
    OPERAND: tl.constexpr = scratch.dtype.element_ty
    segment, cells = own_cells(sequences, heads, tiles)
    token, row = tl.arange(0, CHUNK)[None, :], tl.arange(0, CHUNK)[:, None]
    d_state, chunks = open_state(d_states, segment, cells), tl.cdiv(segment.length, CHUNK).to(tl.int32)
    for n in tl.range(chunks, num_stages=tiles.SCAN_STAGES):
        chunk, record = nth_chunk(scratch, segment.span, chunks - 1 - n, heads, cells.head, tiles)
        held = d_state.to(OPERAND)
        tl.store(record.d_state + cells.value * tiles.KEY_TILE + cells.key, held)
        do = load_rows(d_out, chunk, cells.head, token, cells.value, tiles.V).to(OPERAND)
        k = tl.load(record.k + row * tiles.KEY_TILE + cells.key)
        y = tl.dot(do, tl.load(record.qk + row * CHUNK + token), input_precision=tiles.PRECISION)
        y = tl.dot(held, tl.trans(k), y, input_precision=tiles.PRECISION)
        du, dv = apply_solve(y, record, row * CHUNK + token, tiles)
        tl.store(record.du + token * tiles.PADDED_V + cells.value, du)
        q = tl.load(record.q + row * tiles.KEY_TILE + cells.key)
        w = tl.load(record.w + row * tiles.KEY_TILE + cells.key)
        d_state = tl.dot(do, q, d_state * tl.load(record.decay + cells.key), input_precision=tiles.PRECISION)
        d_state = tl.dot(dv, w, d_state, input_precision=tiles.PRECISION)
    close_state(d_states, segment, cells, d_state)
    pdl_wait(tiles.PDL)  # the next kernel waits only for this one, and needs the recomputed states too


@triton.jit
def own_cells(sequences: Sequences, heads: Heads, tiles: BackwardTiles) -> tuple[Segment, Cells]:
    PARTS: tl.constexpr = tiles.PADDED_V // tiles.VALUE_TILE
    part, rest, size = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS, heads.size.to(tl.int32)
    value = part * tiles.VALUE_TILE + tl.arange(0, tiles.VALUE_TILE)[:, None]
    cells = Cells(heads.first + rest % size, value, tl.arange(0, tiles.KEY_TILE)[None, :])
    return whole_sequence(sequences, (rest // size).to(tl.int64), CHUNK), cells


@triton.jit
def nth_chunk(
    scratch: tl.tensor, sequence: Span, n: tl.tensor, heads: Heads, head: tl.tensor, tiles: BackwardTiles
) -> tuple[Span, Record]:
    start, chunk_index = sequence.start + n * CHUNK, sequence.chunk_index + n
    chunk = Span(sequence.batch, start, tl.minimum(start + CHUNK, sequence.end), chunk_index)
    return chunk, record_at(scratch, chunk_index * heads.size + (head - heads.first), tiles)


@triton.jit
def apply_solve(
    y: tl.tensor, record: Record, cell: tl.tensor, tiles: BackwardTiles
) -> tuple[tl.tensor, tl.tensor]:
    """`y + (beta y) @ solve[cell]`, and beta times that as an operand."""
    OPERAND: tl.constexpr = record.solve.dtype.element_ty
    beta = tl.load(record.beta + tl.arange(0, CHUNK)[None, :])
    scaled, solve = y * beta, tl.load(record.solve + cell)
    rounded = scaled.to(OPERAND)
    y = tl.dot(rounded, solve, y, input_precision=tiles.PRECISION)
    if tiles.SPLIT_SOLVE:
        y = tl.dot(rounded, tl.load(record.solve_rest + cell), y)
        y = tl.dot((scaled - rounded.to(tl.float32)).to(OPERAND), solve, y)
    return y, (y * beta).to(OPERAND)
