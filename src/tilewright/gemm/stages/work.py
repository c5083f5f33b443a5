"""Finding a program's piece of work on the device. `tilewright.gemm.schedule` explains pieces."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.tiling import TileOrder
from tilewright.tiling.device import tile_at


class Work(NamedTuple):
    m_tiles: tl.int64
    n_tiles: tl.int64
    order: TileOrder
    splits: tl.int64
    turns: tl.int64
    steps: tl.int64
    """Along the whole of K."""


class Piece(NamedTuple):
    m_tile: tl.tensor
    n_tile: tl.tensor
    split: tl.tensor
    first: tl.tensor
    """Its steps along K are `range(first, end)`."""
    end: tl.tensor


@triton.jit
def count_pieces(work: Work) -> tl.tensor:
    return (work.m_tiles * work.n_tiles * work.splits).to(tl.int32)


@triton.jit
def piece_at(work: Work, index: tl.tensor) -> Piece:
    splits, turns = work.splits.to(tl.int32), work.turns.to(tl.int32)
    m_tile, n_tile = tile_at(index // splits, work.m_tiles, work.n_tiles, work.order)
    first = index % splits * turns
    return Piece(m_tile, n_tile, index % splits, first, tl.minimum(first + turns, work.steps.to(tl.int32)))
