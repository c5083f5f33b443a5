"""One program computes one segment of work."""

import triton
import triton.language as tl

from tilewright.epilogues.store import EpilogueArguments, finish_tile
from tilewright.gemm.common.operands import OperandArguments, multiply_tiles
from tilewright.gemm.common.work import LinearWork, segment_at


@triton.jit
def linear_portable(
    x: OperandArguments,
    weight: OperandArguments,
    work: LinearWork,
    epilogue: EpilogueArguments,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Computes a product and its epilogue, with a program for each segment."""
    segment = segment_at(work, tl.program_id(0))
    row = segment.m_tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = segment.n_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = multiply_tiles(x, weight, row, channel[:, None], segment.first, segment.end, BLOCK_K, OPERAND)
    finish_tile(epilogue, acc, segment.part, row, channel[None, :])
