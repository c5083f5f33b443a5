"""Copies an input that the kernels cannot read at full width, such as one whose tokens are contiguous."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.inputs import KEYS_SHARED, coordinates, fetch, locate
from tilewright.kda.intra_chunk.slices import CHUNK, DIM
from tilewright.primitives.gluon import barrier
from tilewright.primitives.strided import Strided
from tilewright.primitives.varlen import Sequences, chunk_at


@gluon.jit
def kda_copy(
    source: Strided,
    target: gl.tensor,
    heads: gl.tensor,
    sequences: Sequences,
    pass_: WorkspacePass,
    by_index: gl.tensor,
) -> None:
    """Copies one chunk of one head into a contiguous target, with a CTA for each chunk index and head.

    The chunk keeps its rows, or if `by_index` goes to those of its chunk index in the pass. Neighbouring CTAs
    have neighbouring tokens, which share DRAM's pages.
    """
    width = (pass_.end - pass_.first).to(gl.int32)
    index, head = gl.program_id(0) % width, gl.program_id(0) // width
    span, _ = chunk_at(sequences, pass_.first + index, CHUNK)
    start, rows = span.start, (span.end - span.start).to(gl.int32)
    tile = gl.allocate_shared_memory(target.dtype.element_ty, [CHUNK, DIM], KEYS_SHARED)
    fetch(tile, locate(source, span.batch, start, head), source, rows)
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()
    row, channel = coordinates(tile.dtype, True)
    first = gl.where(by_index != 0, index * CHUNK, span.batch * sequences.tokens + start)
    pointers = target + ((first + row) * heads + head) * DIM + channel
    gl.store(pointers, tile.load(pointers.type.layout), row < rows)
