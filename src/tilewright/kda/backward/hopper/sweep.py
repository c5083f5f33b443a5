"""The gradients of a block with a gate for each channel, from its last tile to its first.

Tokens in different tiles meet at the tiles' borders, so no exponent is positive. The tiles between them decay
the sums, as in Horner's rule.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.backward.activation_gradients import through_gate
from tilewright.kda.backward.hopper.factors import BLOCK
from tilewright.kda.backward.hopper.products import StateTerms, by_warps, read_tile
from tilewright.kda.backward.hopper.tiles import (
    FROM_START,
    TO_END,
    Spans,
    TileGradients,
    decay_over,
    pair_tile,
    spread,
    through_operands,
    through_own_pairs,
    to_readers,
    to_writers,
    whole_decay,
)
from tilewright.kda.common.gates import READY, Gates, activate_gates
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.primitives.gluon import barrier, widened
from tilewright.primitives.warp_matrices import TILE, dot, filled, indices, renamed, scaled, scaled_sum, sides

TILES = gl.constexpr(4)


class BlockInputs(NamedTuple):
    readers: gl.shared_memory_descriptor
    g: gl.shared_memory_descriptor
    pairs: gl.tuple
    """The parts of what `pair_gradients` returned. A tile's own pairs are too few to need the second."""
    rate: gl.tensor
    bias: gl.tensor
    rows: gl.tensor


class BlockOutputs(NamedTuple):
    """The gradients wait here. In registers, ptxas would put off their arithmetic, and spill its operands."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    g: gl.shared_memory_descriptor
    shares: gl.shared_memory_descriptor
    """Each tile's shares of the gradients of `A_log` and of `dt_bias`, for each channel."""


class OpenTiles(NamedTuple):
    """What the tiles need of each other. Each field has an entry for each tile."""

    gates: gl.tuple
    """Lifted log decays, in float16."""
    keys: gl.tuple
    """k, decayed until the tile's end."""
    decays: gl.tuple
    """The decay over the whole tile."""


class Sweep(NamedTuple):
    """The gradients that the later tiles and the leaving state hand back, decayed to the current border."""

    written: gl.tuple
    """Those of each earlier tile's writes."""
    spanning: gl.tensor
    """That of the entering state, times that state, and summed over the value channels."""


@gluon.jit
def rounded_tiles(terms: StateTerms) -> StateTerms:
    """Cuts the terms into tiles. The readers' are never added to, so they can wait in bf16."""
    q, k = in_tiles(terms.q.to(gl.bfloat16)), in_tiles(terms.k.to(gl.bfloat16))
    return StateTerms(q, k, in_tiles(terms.writer), terms.whole)


@gluon.jit
def in_tiles(x: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = filled(0.0, TILE, TILE).type.layout
    left, right = sides(by_warps(x))
    return [renamed(tile, LAYOUT) for tile in sides(left) + sides(right)]


@gluon.jit
def sweep_tiles(
    inputs: BlockInputs, terms: StateTerms, outputs: BlockOutputs, spans: Spans, gates: Gates
) -> None:
    """`terms` is from `rounded_tiles`."""
    tiles, sweep = open_tiles(inputs, spans, gates), Sweep(terms.writer, terms.whole)
    for n in gl.static_range(TILES - 1, -1, -1):
        barrier()  # or ptxas would keep what was loaded before, and spill it
        d, sweep = differentiate_tile(inputs, tiles, (terms.q[n], terms.k[n]), sweep, spans, n)
        store_tile(inputs, outputs, d, tiles.gates[n], gates, n)


@gluon.jit
def open_tiles(inputs: BlockInputs, spans: Spans, gates: Gates) -> OpenTiles:
    lifted: gl.tuple = ()
    keys: gl.tuple = ()
    for n in gl.static_range(TILES):
        raw, live = raw_gates(inputs, n)
        lifted += (activate_gates(gates, raw, inputs.rate, inputs.bias, live, gl.float16),)
        keys += (scaled(read_tile(inputs.readers, BLOCK + n * TILE), decay_over(lifted[n], spans, TO_END)),)
    return OpenTiles(lifted, keys, [whole_decay(x, spans) for x in lifted])


@gluon.jit
def raw_gates(inputs: BlockInputs, N: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A tile of g, and whether each of its tokens is in the sequence."""
    raw = widened(read_tile(inputs.g, N * TILE))
    column = indices(raw)[2]
    by_lane = column & 6  # without it a column is a constant, and needs no register
    return raw, N * TILE + (column ^ by_lane) < inputs.rows - by_lane


@gluon.jit
def differentiate_tile(
    inputs: BlockInputs, tiles: OpenTiles, read: gl.tuple, sweep: Sweep, spans: Spans, N: gl.constexpr
) -> tuple[TileGradients, Sweep]:
    """`read` is what the entering state gives the tile's two readers."""
    q, k = read_tile(inputs.readers, N * TILE), read_tile(inputs.readers, BLOCK + N * TILE)
    since, spanning = decay_over(tiles.gates[N], spans, FROM_START), sweep.spanning * tiles.decays[N]
    readers = scaled(q, since), scaled(k, since)
    d, written = through_writers(tiles, sweep.written, spanning, readers, inputs.pairs, spans, N)
    from_state = scaled_sum(readers[0], read[0], scaled(readers[1], read[1]))
    sweep = Sweep(written, spanning + gl.sum(widened(from_state), 2, keep_dims=True))
    d = through_operands(d, readers, sum_readings(tiles, read, inputs.pairs, N), since, spans, FROM_START)
    return through_own_pairs(d, q, k, tiles.gates[N], inputs.pairs[0], spans, N), sweep


@gluon.jit
def through_writers(
    tiles: OpenTiles,
    written: gl.tuple,
    spanning: gl.tensor,
    readers: gl.tuple,
    pairs: gl.tuple,
    spans: Spans,
    N: gl.constexpr,
) -> tuple[TileGradients, gl.tuple]:
    """Opens a tile's gradients with those of its writes, and of all that passes over it.

    It also returns the earlier tiles' `written`, with this tile's readers added.
    """
    earlier: gl.tuple = ()
    for n in gl.static_range(N):
        later = written[n] * tiles.decays[N]
        spanning = spanning * tiles.decays[n] + gl.sum(widened(tiles.keys[n]) * later, 2, keep_dims=True)
        for part in gl.static_range(len(pairs)):
            later = dot(readers[0], to_writers(pair_tile(pairs[part], 0, N, n)), later)
            later = dot(readers[1], to_writers(pair_tile(pairs[part], 1, N, n)), later)
        earlier += (later,)
    d_g = spread(scaled(tiles.keys[N], written[N]), spans, TO_END, spanning)
    d_k = written[N] * decay_over(tiles.gates[N], spans, TO_END)
    return TileGradients(filled(-0.0, TILE, TILE), d_k, d_g), earlier  # adding -0 costs no instruction


@gluon.jit
def sum_readings(tiles: OpenTiles, read: gl.tuple, pairs: gl.tuple, N: gl.constexpr) -> gl.tuple:
    """The gradients of a tile's decayed readers, from the entering state and from the earlier tiles."""
    d_q, d_k = widened(read[0]), widened(read[1])
    for n in gl.static_range(N):
        d_q, d_k = d_q * tiles.decays[n], d_k * tiles.decays[n]
        for part in gl.static_range(len(pairs)):
            d_q = dot(tiles.keys[n], to_readers(pair_tile(pairs[part], 0, N, n)), d_q)
            d_k = dot(tiles.keys[n], to_readers(pair_tile(pairs[part], 1, N, n)), d_k)
    return d_q, d_k


@gluon.jit
def store_tile(
    inputs: BlockInputs,
    outputs: BlockOutputs,
    d: TileGradients,
    lifted: gl.tensor,
    gates: Gates,
    N: gl.constexpr,
) -> None:
    raw, live = raw_gates(inputs, N)
    d_g, d_rate = through_gate(gates, raw, inputs.rate, inputs.bias, live, lifted, d.g)
    rounded = [x.to(gl.bfloat16).reshape(DIM, TILE) for x in (d.q, d.k, d_g)]
    barrier()  # other warps may still be reading what lies under the outputs
    for n in gl.static_range(len(rounded)):
        outputs[n].slice(N * TILE, TILE).permute([1, 0]).store(rounded[n])
    if gates.form != READY:
        both = gl.join(gl.sum(d_rate, 2).reshape(DIM), gl.sum(d_g, 2).reshape(DIM))
        outputs.shares.slice(N * 2 * DIM, 2 * DIM).store(both.permute(1, 0).reshape(2 * DIM))
