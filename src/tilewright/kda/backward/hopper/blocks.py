"""A block's stages of shared memory in `keys` and `shared_keys`, and the loads that fill them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewright.kda.backward.hopper import plan
from tilewright.kda.backward.hopper.factors import BLOCK, FACTORS
from tilewright.kda.intra_chunk.slices import DIM
from tilewright.kda.prefill.hopper.operands import FLAT
from tilewright.kda.prefill.hopper.per_head.stages import RAW
from tilewright.primitives.gluon import barrier, reinterpret, tma_load
from tilewright.primitives.pipeline import (
    PipelineState,
    allocate_barriers,
    allocate_stages,
    arrive,
    state_at,
    wait,
)
from tilewright.primitives.varlen import Span

STATE_ROWS, FACTOR_BYTES = gl.constexpr(plan.STATE_ROWS), gl.constexpr(plan.FACTOR_BYTES)
WARPS = gl.constexpr(8)
"""The consumer warps. Each has 16 of the key channels."""
ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS.value, 1], [1, 0]))
"""Eight lanes share a token's row."""


class SourceMaps(NamedTuple):
    states: gl.tensor
    writes: gl.tensor
    d_out: gl.tensor
    d_v: gl.tensor
    factors: gl.tensor


class Sources(NamedTuple):
    """What the scans left for a block. Its one stage is refilled as soon as its products are done."""

    state: gl.shared_memory_descriptor
    """[V, K], as is `d_state`."""
    d_state: gl.shared_memory_descriptor
    u: gl.shared_memory_descriptor
    d_readings: gl.shared_memory_descriptor
    """The rows of do, and then those of dv."""
    factors: gl.shared_memory_descriptor
    """Two stages, since they are read for longer."""
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Readers(NamedTuple):
    """The stages of a block's q and k."""

    tiles: gl.shared_memory_descriptor
    """In each, the rows of q and then those of k."""
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def allocate_sources(factors_map: gl.tensor) -> Sources:
    return Sources(
        gl.allocate_shared_memory(gl.bfloat16, [DIM, DIM], RAW),
        gl.allocate_shared_memory(gl.bfloat16, [DIM, DIM], RAW),
        gl.allocate_shared_memory(gl.bfloat16, [BLOCK, DIM], RAW),
        gl.allocate_shared_memory(gl.bfloat16, [2 * BLOCK, DIM], RAW),
        allocate_stages(factors_map, 2),
        allocate_barriers(1, 1),
        allocate_barriers(1, 1),
    )


@gluon.jit
def allocate_readers(STAGES: gl.constexpr) -> Readers:
    tiles = gl.allocate_shared_memory(gl.bfloat16, [STAGES, 2 * BLOCK, DIM], RAW)
    return Readers(tiles, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 1))


@gluon.jit
def load_sources(
    sources: Sources, maps: SourceMaps, count: gl.tensor, record: gl.tensor, block: Span, head: gl.tensor
) -> None:
    full, first = sources.full.index(0), record * STATE_ROWS
    await_room(sources.empty, count)
    mbarrier.expect(full, 2 * DIM * (STATE_ROWS + 2 * BLOCK) + FACTOR_BYTES)
    load_rows((maps.d_out, maps.d_v), block, head, full, sources.d_readings)
    tma_load(maps.writes, [first + 2 * DIM, 0], full, sources.u)
    tma_load(maps.states, [first, 0], full, sources.state)
    tma_load(maps.states, [first + DIM, 0], full, sources.d_state)
    tma_load(maps.factors, [record, 0, 0], full, sources.factors.index(count % 2))


@gluon.jit
def load_readers(
    readers: Readers,
    maps: gl.tuple,
    count: gl.tensor,
    block: Span,
    key_head: gl.tensor,
    OTHER_BYTES: gl.constexpr,
) -> None:
    """`maps` is q's and k's. The stage's barrier also waits for the `OTHER_BYTES` that the caller loads."""
    stage = state_at(readers.full, count).stage
    await_room(readers.empty, count)
    mbarrier.expect(readers.full.index(stage), 2 * 2 * BLOCK * DIM + OTHER_BYTES)
    load_rows(maps, block, key_head, readers.full.index(stage), readers.tiles.index(stage))


@gluon.jit
def await_room(empty: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    state = state_at(empty, count)
    wait(empty, PipelineState(state.stage, 1 - state.phase))


@gluon.jit
def load_rows(
    maps: gl.tuple,
    block: Span,
    head: gl.tensor,
    full: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    """Stacks a block of each map in the tile. The maps are `rows_map`s."""
    WIDTH: gl.constexpr = maps[0].block_shape[-1]
    LAYOUT: gl.constexpr = maps[0].layout
    BOXES: gl.constexpr = len(maps) * DIM // WIDTH
    boxes = reinterpret(tile, tile.dtype, [BOXES, 1, 1, BLOCK, WIDTH], LAYOUT)
    batch, start = block.batch.to(gl.int32), block.start.to(gl.int32)
    for n in gl.static_range(BOXES):
        coordinates = [batch, head.to(gl.int32), start, n // len(maps) * WIDTH]
        tma_load(maps[n % len(maps)], coordinates, full, boxes.index(n))


@gluon.jit
def await_sources(sources: Sources, count: gl.tensor, rows: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits for the `count`-th block's sources, and returns its factors."""
    wait(sources.full, state_at(sources.full, count))
    clear_tails(sources.d_readings, rows)
    return reinterpret(sources.factors, gl.float32, [2, FACTORS], FLAT).index(count % 2)


@gluon.jit
def await_readers(readers: Readers, count: gl.tensor, rows: gl.tensor) -> gl.shared_memory_descriptor:
    state = state_at(readers.full, count)
    wait(readers.full, state)
    clear_tails(readers.tiles.index(state.stage), rows)
    return readers.tiles.index(state.stage)


@gluon.jit
def release_readers(readers: Readers, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Frees their stage, and returns the rows of q and of k."""
    state = state_at(readers.empty, count)
    tile = readers.tiles.index(state.stage)
    q, k = tile.slice(0, BLOCK).load(ROWS), tile.slice(BLOCK, BLOCK).load(ROWS)
    arrive(readers.empty, state)
    return q, k


@gluon.jit
def clear_tails(tile: gl.shared_memory_descriptor, rows: gl.tensor) -> None:
    """Zeroes what follows the first `rows` of each block in the tile. It may be NaN, and 0 * NaN is NaN."""
    if rows < BLOCK:
        row = gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS))[:, None]
        for n in gl.static_range(tile.shape[0] // BLOCK):
            part = tile.slice(n * BLOCK, BLOCK)
            part.store(gl.where(row < rows, part.load(ROWS), 0.0))
        fence_async_shared()
        barrier()
