"""Preparation as a kernel of its own: one CTA writes the operands of two of the portable scan's steps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.inputs import (
    Window,
    claim_rows,
)
from tilewright.kda.intra_chunk.lone import load_lone_chunk, prepare_chunk
from tilewright.kda.intra_chunk.slices import DIM, Form, OperandTargets
from tilewright.kda.prefill.portable.operands import starts_of
from tilewright.primitives.varlen import Sequences


@gluon.jit
def kda_ampere_blackwell_prepare(
    scratch: gl.tensor,
    tokens: Tokens,
    sequences: Sequences,
    pass_: WorkspacePass,
    out: gl.tensor,
    form: Form,
) -> None:
    """Turns a chunk into the scan's operands, with a CTA of four warps for each chunk index and head."""
    heads = tokens.heads.to(gl.int32)
    # Last block first: the scan starts with what was written last, and finds it in L2.
    index = gl.num_programs(0) - 1 - gl.program_id(0)
    block = claim_rows(sequences, tokens, out, pass_.first + index // heads, index % heads)
    rows = (block.end - block.start).to(gl.int32)
    if rows > 0:
        window = Window(block.batch, block.start, rows, index % heads, block.start)
        x = starts_of(scratch, 2 * index, DIM)
        targets = OperandTargets(x.q, x.k, x.w, x.qk, x.solve, x.solve_rest, x.decay, x.k, x.decay)
        prepare_chunk(load_lone_chunk(tokens, window, form), tokens, targets, form)
