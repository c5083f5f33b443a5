"""The stages of shared memory around two scanning warpgroups, in `kda_scan` and in `kda_per_head`."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.primitives.pipeline import allocate_barriers, allocate_stages, state_at


class ScanPipeline(NamedTuple):
    """The scan's pipeline, whose items are chunks. They are counted through all of a worker's segments."""

    operands: Any
    """The kernel's own stages, which only its step reads."""
    tokens: gl.shared_memory_descriptor
    """Two tiles in each stage, one for each half: values on the way in, and outputs on the way out."""
    full: gl.shared_memory_descriptor
    """The barriers that complete when a chunk is ready to be scanned."""
    scanned: gl.shared_memory_descriptor
    """The barriers that complete when a chunk's values have become outputs."""
    empty: gl.shared_memory_descriptor
    """The barriers that complete when those outputs have left."""


@gluon.jit
def allocate_pipeline(
    operands: gl.shared_memory_descriptor | gl.tuple,
    v_map: gl.tensor,
    STAGES: gl.constexpr,
    FILLERS: gl.constexpr,
) -> ScanPipeline:
    """`FILLERS` is the number of warps that each bring a part of a chunk."""
    return ScanPipeline(
        operands,
        allocate_stages(v_map, 2 * STAGES),
        allocate_barriers(STAGES, FILLERS),
        allocate_barriers(STAGES, 2),
        allocate_barriers(STAGES, 1),
    )


@gluon.jit
def tile_of(pipeline: ScanPipeline, count: gl.tensor, half: gl.tensor) -> gl.shared_memory_descriptor:
    return pipeline.tokens.index(2 * state_at(pipeline.full, count).stage + half)
