"""Preparation as a kernel of its own: one CTA writes the operands of two of the portable scan's steps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.intra_chunk.decays import activate_tile, allocate_products, decay_tiles, take_tile
from tilewright.kda.intra_chunk.inputs import (
    Window,
    allocate_inputs,
    claim_rows,
    fetch_inputs,
    load_parameters,
)
from tilewright.kda.intra_chunk.norms import allocate_norms, find_norms
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, Form, OperandTargets
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.kda.prefill.portable.operands import starts_of
from tilewright.primitives.gluon import barrier
from tilewright.primitives.varlen import Sequences
from tilewright.primitives.warp_matrices import TILE, as_right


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
        inputs, norms, spans = allocate_inputs(tokens), allocate_norms([CHUNK]), make_spans()
        window = Window(block.batch, block.start, rows, index % heads, block.start)
        fetch_inputs(inputs, tokens, window)
        parameters = load_parameters(tokens, window)
        x = starts_of(scratch, 2 * index, DIM)
        targets = OperandTargets(x.q, x.k, x.w, x.qk, x.solve, x.solve_rest, x.decay, x.k, x.decay)
        async_copy.wait_group(0)
        barrier()
        find_norms(norms, inputs, tokens, parameters.beta, rows, form.SOLVE_PARTS == 2)
        first = take_tile(inputs, 0, activate_tile(inputs.g, 0, tokens.gates, parameters, rows), spans)
        second = take_tile(inputs, TILE, activate_tile(inputs.g, TILE, tokens.gates, parameters, rows), spans)
        products, lower = allocate_products(), allocate_lower(form)
        keys = decay_tiles(first, second, norms, products, targets, form, False)
        sum_products(products, norms, lower, targets, form)
        solve_writes(lower, norms, as_right(keys), targets, form)
