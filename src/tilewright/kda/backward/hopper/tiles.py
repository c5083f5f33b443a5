"""The gradients of one tile of 16 tokens, with a gate for each channel. A warp has 16 channels by 16 tokens.

The usual gradient of a log decay is a suffix sum of `q dq - k dk`, in which the pairs that do not span the
gate must cancel. Here each decayed operand hands its gradient to just the gates that it spans, so every term
has the gate's own decay as a factor.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.backward.hopper.blocks import WARPS
from tilewright.kda.backward.hopper.factors import BLOCK
from tilewright.kda.common.gates import LIFT
from tilewright.kda.common.products import separated, to_border
from tilewright.kda.intra_chunk.spans import SQUARE
from tilewright.primitives.warp_matrices import (
    HALF,
    TILE,
    beside,
    dot,
    filled,
    indices,
    masked,
    operand_layout,
    read_shared,
    scaled,
    scaled_sum,
    sides,
)

LEVELS = gl.constexpr(4)
"""The halvings that take a tile down to single tokens. Span `n` reaches a token's border at level `n`."""
FROM_START, TO_END, WHOLE = (gl.constexpr(n) for n in range(4, 7))
"""The other spans, which reach the tile's ends."""
RIGHT = gl.constexpr(operand_layout(1, WARPS.value))


class Spans(NamedTuple):
    """The 0/1 matrices that say which gates each token's span has."""

    sums: gl.shared_memory_descriptor
    """[gate, token], divided by `LIFT`, in float16."""
    shares: gl.shared_memory_descriptor
    """[token, gate], in bf16."""


class TileGradients(NamedTuple):
    q: gl.tensor
    k: gl.tensor
    g: gl.tensor
    """That of the plain log decays."""


@gluon.jit
def make_spans() -> Spans:
    spans = Spans(
        gl.allocate_shared_memory(gl.float16, [WHOLE + 1, TILE, TILE], SQUARE),
        gl.allocate_shared_memory(gl.bfloat16, [WHOLE + 1, TILE, TILE], SQUARE),
    )
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [2, 16], [WARPS, 1], [1, 0])
    token = gl.arange(0, TILE, gl.SliceLayout(1, layout))[:, None]
    gate = gl.arange(0, TILE, gl.SliceLayout(0, layout))[None, :]
    for level in gl.static_range(LEVELS):
        store_span(spans, level, to_border(token, gate, level))
    store_span(spans, FROM_START, gate <= token)
    store_span(spans, TO_END, gate > token)
    store_span(spans, WHOLE, gate + token >= 0)
    return spans


@gluon.jit
def store_span(spans: Spans, SPAN: gl.constexpr, selected: gl.tensor) -> None:
    spans.sums.index(SPAN).permute([1, 0]).store(gl.where(selected, 1 / LIFT, 0.0).to(gl.float16))
    spans.shares.index(SPAN).store(gl.where(selected, 1.0, 0.0).to(gl.bfloat16))


@gluon.jit
def decay_over(gates: gl.tensor, spans: Spans, SPAN: gl.constexpr) -> gl.tensor:
    return gl.exp2(dot(gates, read_shared(spans.sums.index(SPAN), RIGHT), filled(0.0, TILE, TILE)))


@gluon.jit
def whole_decay(gates: gl.tensor, spans: Spans) -> gl.tensor:
    """The decay over the tile, in every column. All of a thread's columns share a register."""
    left, _ = sides(decay_over(gates, spans, WHOLE))
    even, _ = left.reshape(WARPS, TILE, HALF // 2, 2).split()
    half = gl.join(even, even).reshape(WARPS, TILE, HALF)
    return beside(half, half)


@gluon.jit
def spread(d_exponent: gl.tensor, spans: Spans, SPAN: gl.constexpr, d_g: gl.tensor) -> gl.tensor:
    """Adds the gradient of each token's exponent to the gates of its span."""
    return dot(d_exponent, read_shared(spans.shares.index(SPAN), RIGHT), d_g)


@gluon.jit
def pair_tile(
    pairs: gl.shared_memory_descriptor, READER: gl.constexpr, LATE: gl.constexpr, EARLY: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The gradients of the pairs between two tiles, as [reader's token, writer's token]. q is reader 0."""
    return pairs.slice(READER * BLOCK + LATE * TILE, TILE).slice(EARLY * TILE, TILE, dim=1)


@gluon.jit
def to_writers(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """As a right operand, it takes readers to the gradients of their writers."""
    return read_shared(tile, RIGHT)


@gluon.jit
def to_readers(tile: gl.shared_memory_descriptor) -> gl.tensor:
    return read_shared(tile.permute([1, 0]), RIGHT)


@gluon.jit
def through_operands(
    d: TileGradients,
    operands: gl.tuple,
    d_operands: gl.tuple,
    decay: gl.tensor,
    spans: Spans,
    SPAN: gl.constexpr,
) -> TileGradients:
    """Adds what comes through `operands`, which are q and k times the decay over a span."""
    d_exponent = scaled_sum(operands[0], d_operands[0], scaled(operands[1], d_operands[1]))
    return TileGradients(
        gl.fma(decay, d_operands[0], d.q),
        gl.fma(decay, d_operands[1], d.k),
        spread(d_exponent, spans, SPAN, d.g),
    )


@gluon.jit
def through_own_pairs(
    d: TileGradients,
    q: gl.tensor,
    k: gl.tensor,
    gates: gl.tensor,
    pairs: gl.shared_memory_descriptor,
    spans: Spans,
    N: gl.constexpr,
) -> TileGradients:
    """Adds what comes through the pairs within the `N`-th tile.

    Halving the tile four times separates each pair once. The two tokens meet at that border, so no exponent
    is positive. A pair's operands are on opposite sides, so one decayed k serves as reader and as writer.
    """
    q_to_k = to_writers(pair_tile(pairs, 0, N, N))
    _, source, target = indices(q_to_k)
    same_half, row, column = source // HALF == target // HALF, source % HALF, target % HALF
    # In this form the compiler sees that the masks of the tile's quadrants are constant or alike.
    late = gl.where(same_half, row > column, source // HALF > target // HALF)
    early = gl.where(same_half, row < column, source // HALF < target // HALF)
    own, zero = masked(q_to_k, same_half & (row == column)), filled(0.0, TILE, TILE)
    d = TileGradients(dot(k, own, d.q), dot(q, own, d.k), d.g)
    q_to_k, k_to_q = masked(q_to_k, late), masked(to_readers(pair_tile(pairs, 0, N, N)), early)
    k_to_k = masked(to_writers(pair_tile(pairs, 1, N, N)), late) + masked(
        to_readers(pair_tile(pairs, 1, N, N)), early
    )
    for level in gl.static_range(LEVELS):
        here = ~same_half if level == LEVELS - 1 else same_half & separated(row, column, level)
        decay = decay_over(gates, spans, level)
        queries, keys = scaled(q, decay), scaled(k, decay)
        d_queries = dot(keys, masked(k_to_q, here), zero)
        d_keys = dot(queries, masked(q_to_k, here), dot(keys, masked(k_to_k, here), zero))
        d = through_operands(d, (queries, keys), (d_queries, d_keys), decay, spans, level)
    return d
