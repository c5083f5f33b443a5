"""The stages of shared memory through which a scanning CTA's chunks pass."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.prefill.hopper.streamed.scratch import allocate_images
from tilewright.primitives.pipeline import (
    allocate_barriers,
    allocate_stages,
    state_at,
)

OPERAND_STAGES, TOKEN_STAGES = gl.constexpr(5), gl.constexpr(8)
"""Values come from DRAM, and their tiles stay until the outputs have left. So they get more."""


class ScanPipeline(NamedTuple):
    """The scan's pipeline, whose items are chunks. They are counted through all of a worker's segments."""

    operands: gl.shared_memory_descriptor
    tokens: gl.shared_memory_descriptor
    """Two tiles in each stage, one for each half: values on the way in, and outputs on the way out."""
    full: gl.shared_memory_descriptor
    """The barriers that complete when TMA has brought a chunk."""
    scanned: gl.shared_memory_descriptor
    """The barriers that complete when a chunk's values have become outputs."""
    empty: gl.shared_memory_descriptor
    """The barriers that complete when those outputs have left."""


@gluon.jit
def allocate_pipeline(v_map: gl.tensor) -> ScanPipeline:
    return ScanPipeline(
        allocate_images(OPERAND_STAGES),
        allocate_stages(v_map, 2 * TOKEN_STAGES),
        allocate_barriers(TOKEN_STAGES, 1),
        allocate_barriers(TOKEN_STAGES, 2),
        allocate_barriers(TOKEN_STAGES, 1),
    )


@gluon.jit
def tile_of(pipeline: ScanPipeline, count: gl.tensor, half: gl.tensor) -> gl.shared_memory_descriptor:
    return pipeline.tokens.index(2 * state_at(pipeline.full, count).stage + half)
