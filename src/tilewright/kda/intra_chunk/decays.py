"""Everything that needs the gates. Each warp works on its own slice."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.gates import Gates, activate_gates, rate_of
from tilewright.kda.intra_chunk import plan
from tilewright.kda.intra_chunk.inputs import SharedInputs, TokenParameters
from tilewright.kda.intra_chunk.norms import Norms
from tilewright.kda.intra_chunk.slices import (
    CHUNK,
    DIM,
    GATES,
    RAW_GATES,
    SLICE,
    Form,
    OperandTargets,
    as_summands,
    is_shared,
    read_tile,
    store_first_row,
    store_tile,
)
from tilewright.kda.intra_chunk.spans import (
    SINCE_ANCHOR,
    SINCE_START,
    TO_LOWER_ANCHOR,
    UNTIL_END,
    WHOLE_TILE,
    log_decay,
)
from tilewright.primitives.gluon import widened
from tilewright.primitives.pipeline import PipelineState, wait
from tilewright.primitives.warp_matrices import (
    HALF,
    RIGHT,
    TILE,
    WARPS,
    beside,
    filled,
    gram,
    halves,
    read_column,
    renamed,
    scaled,
    stacked,
)

CENTRE, CENTRED_ONE = gl.constexpr(plan.ANCHOR_BITS // 2 * 1.0), gl.constexpr(2.0 ** (plan.ANCHOR_BITS // 2))
"""Factors are scaled by this power of two, which centres the decays from an anchor in bf16's range."""
PARTS = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 2, [2, 1, 0]))


class TokenTile(NamedTuple):
    q: gl.tensor
    k: gl.tensor
    gates: gl.tensor
    """Lifted log decays, in float16."""
    spans: gl.shared_memory_descriptor


class Triangle(NamedTuple):
    """The quadrants of a lower triangle. Triton would put barriers between stores to one allocation."""

    first: gl.shared_memory_descriptor
    corner: gl.shared_memory_descriptor
    second: gl.shared_memory_descriptor


class Products(NamedTuple):
    """`q_i k_j` and `k_i k_j`, decayed from j to i and summed over each slice.

    They are right only below the diagonal.
    """

    qk: Triangle
    kk: Triangle


@gluon.jit
def allocate_triangle(dtype: gl.constexpr, SHAPE: gl.constexpr, layout: gl.constexpr) -> Triangle:
    return Triangle(
        gl.allocate_shared_memory(dtype, SHAPE, layout),
        gl.allocate_shared_memory(dtype, SHAPE, layout),
        gl.allocate_shared_memory(dtype, SHAPE, layout),
    )


@gluon.jit
def allocate_products() -> Products:
    SHAPE: gl.constexpr = [WARPS, TILE, TILE]
    return Products(allocate_triangle(gl.float32, SHAPE, PARTS), allocate_triangle(gl.float32, SHAPE, PARTS))


@gluon.jit
def activate_tile(
    g: gl.shared_memory_descriptor,
    FIRST_ROW: gl.constexpr,
    gates: Gates,
    parameters: TokenParameters,
    rows: gl.tensor,
) -> gl.tensor:
    """The gates of a `TokenTile`."""
    live = FIRST_ROW + gl.arange(0, TILE, gl.SliceLayout(1, GATES))[:, None] < rows
    raw = renamed(widened(g.slice(FIRST_ROW, TILE).load(RAW_GATES)), GATES)
    return as_summands(
        activate_gates(gates, raw, rate_of(parameters.log_rate), parameters.bias, live, gl.float16)
    )


@gluon.jit
def take_tile(
    inputs: SharedInputs, FIRST_ROW: gl.constexpr, gates: gl.tensor, spans: gl.shared_memory_descriptor
) -> TokenTile:
    q, k = read_tile(inputs.q.slice(FIRST_ROW, TILE)), read_tile(inputs.k.slice(FIRST_ROW, TILE))
    return TokenTile(q, k, gates, spans)


@gluon.jit
def decay_tiles(
    first: TokenTile,
    second: TokenTile,
    norms: Norms,
    products: Products,
    targets: OperandTargets,
    form: Form,
    halfway: gl.tensor,
    summed: gl.shared_memory_descriptor | None = None,
    turn: PipelineState | None = None,
) -> gl.tensor:
    """Stores q, k and decay, and fills `products`. Returns the keys, decayed since their step's start.

    If other warps sum the products, `summed` and `turn` say when they have finished with the last chunk's.
    """
    centred = centred_log_decay(first)
    qk, kk = pairs_within(first, centred, form)
    over_first, over_second = decay_over(first), decay_over(second)
    if summed is not None:
        wait(summed, turn)
    products.qk.first.store(qk)
    products.kk.first.store(kk)
    first_keys = store_since(first, since_start(first, centred, form), 0, norms, targets, form)
    until_border = until_end(first, centred, over_first, form)
    at_border = scaled(first.k, until_border)
    if form.APART == 0:
        store_first_row(targets.decay, over_first * over_second)
        store_tile(targets.k, scaled(first.k, until_border * over_second), 0, 0)
    else:
        store_first_row(targets.decay, over_first)
        store_first_row(targets.decay + form.APART // 2, over_second)
        store_tile(targets.k, at_border, 0, form.APART)

    centred = centred_log_decay(second)
    qk, kk = pairs_within(second, centred, form)
    products.qk.second.store(qk)
    products.kk.second.store(kk)
    since, qk, kk = since_start(second, centred, form), filled(0.0, TILE, TILE), filled(0.0, TILE, TILE)
    if form.APART == 0:
        # Tokens in different tiles meet at the border, so neither exponent is positive.
        qk, kk = gram(scaled(second.q, since), at_border, qk), gram(scaled(second.k, since), at_border, kk)
        since *= over_first
    products.qk.corner.store(qk)
    products.kk.corner.store(kk)
    second_keys = store_since(second, since, TILE, norms, targets, form)
    store_tile(targets.k, scaled(second.k, until_end(second, centred, over_second, form)), TILE, form.APART)
    if form.HALFWAY:  # noqa: SIM102  (Triton 3.6 cannot compile stores that a constant makes dead)
        if halfway:
            store_tile(targets.halfway_k, at_border, 0, 1)
            store_first_row(targets.halfway_decay, over_first)
    return stacked(first_keys, second_keys)


@gluon.jit
def decay(tile: TokenTile, SPAN: gl.constexpr) -> gl.tensor:
    return gl.exp2(log_decay(tile.spans, SPAN, tile.gates))


@gluon.jit
def since_start(tile: TokenTile, centred: gl.tensor, form: Form) -> gl.tensor:
    if form.ONE_ANCHOR:
        return gl.exp2(centred) * (1 / CENTRED_ONE)
    else:
        return decay(tile, SINCE_START)


@gluon.jit
def until_end(tile: TokenTile, centred: gl.tensor, over: gl.tensor, form: Form) -> gl.tensor:
    if form.ONE_ANCHOR:
        return gl.exp2(centred * -1.0) * (over * CENTRED_ONE)
    else:
        return decay(tile, UNTIL_END)


@gluon.jit
def centred_log_decay(tile: TokenTile) -> gl.tensor:
    """log2 of the decay since the tile's start, centred.

    With one anchor, every factor comes from two powers of this, which the compiler takes only once. Otherwise
    it is not used.
    """
    return log_decay(tile.spans, SINCE_START, tile.gates, CENTRE)


@gluon.jit
def decay_over(tile: TokenTile) -> gl.tensor:
    """The decay over the whole tile, repeated in every row."""
    whole, _ = halves(decay(tile, WHOLE_TILE))
    return stacked(whole, whole)


@gluon.jit
def store_since(
    tile: TokenTile,
    since: gl.tensor,
    FIRST_ROW: gl.constexpr,
    norms: Norms,
    targets: OperandTargets,
    form: Form,
) -> gl.tensor:
    """Stores q with this decay, and returns k with it. In shared memory, k also waits in the place of w."""
    q_factor = read_column(norms.q_factor.slice(FIRST_ROW, TILE))
    store_tile(targets.q, scaled(tile.q, since * q_factor), FIRST_ROW, form.APART)
    keys = scaled(tile.k, since)
    if is_shared(targets.w):
        targets.w.slice(FIRST_ROW, TILE).store(keys.permute(1, 0, 2).reshape(TILE, DIM))
    return keys


@gluon.jit
def waiting_keys(targets: OperandTargets) -> gl.tensor:
    """The keys that `store_since` left in shared memory, as a right operand."""
    flat = gl.zeros([WARPS, CHUNK, SLICE], gl.bfloat16, RIGHT).permute(1, 0, 2).reshape(CHUNK, DIM)
    return renamed(targets.w.load(flat.type.layout).reshape(CHUNK, WARPS, SLICE).permute(1, 0, 2), RIGHT)


@gluon.jit
def pairs_within(tile: TokenTile, centred: gl.tensor, form: Form) -> tuple[gl.tensor, gl.tensor]:
    """Computes `q_i k_j` and `k_i k_j` for the pairs within a tile."""
    if form.ONE_ANCHOR:
        forward, keys = gl.exp2(centred), scaled(tile.k, gl.exp2(centred * -1.0))
        zero = filled(0.0, TILE, TILE)
        return gram(scaled(tile.q, forward), keys, zero), gram(scaled(tile.k, forward), keys, zero)
    else:
        return pairs_by_halves(tile)


@gluon.jit
def pairs_by_halves(tile: TokenTile) -> tuple[gl.tensor, gl.tensor]:
    """Lets two tokens meet at the first token of the later one's half, which no later token affects.

    A product takes one half's q and k together, so that it makes nothing above the diagonal blocks.
    """
    since_anchor = log_decay(tile.spans, SINCE_ANCHOR, tile.gates, CENTRE)
    forward = gl.exp2(since_anchor)
    upper, lower = by_halves(scaled(tile.q, forward), scaled(tile.k, forward))
    upper_keys, _ = halves(scaled(tile.k, gl.exp2(since_anchor * -1.0)))
    lower_keys = scaled(tile.k, gl.exp2(log_decay(tile.spans, TO_LOWER_ANCHOR, tile.gates, -CENTRE)))
    upper = gram(upper, upper_keys, filled(0.0, TILE, HALF))
    return by_halves(beside(upper, upper), gram(lower, lower_keys, filled(0.0, TILE, TILE)))


@gluon.jit
def by_halves(a: gl.tensor, b: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Regroups two tiles as both upper halves and both lower halves. It is its own inverse."""
    a_upper, a_lower = halves(a)
    b_upper, b_lower = halves(b)
    return stacked(a_upper, b_upper), stacked(a_lower, b_lower)
