"""The whole stage, for a CTA that prepares only one chunk. Other CTAs hide the latency of its loads."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.intra_chunk.decays import activate_tile, allocate_products, decay_tiles, take_tile
from tilewright.kda.intra_chunk.inputs import (
    SharedInputs,
    TokenParameters,
    Window,
    allocate_inputs,
    fetch_inputs,
    load_parameters,
)
from tilewright.kda.intra_chunk.norms import Norms, allocate_norms, find_norms
from tilewright.kda.intra_chunk.slices import CHUNK, Form, OperandTargets
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.primitives.gluon import barrier
from tilewright.primitives.warp_matrices import TILE, as_right


class LoneChunk(NamedTuple):
    inputs: SharedInputs
    parameters: TokenParameters
    norms: Norms
    spans: gl.shared_memory_descriptor
    rows: gl.tensor


@gluon.jit
def load_lone_chunk(tokens: Tokens, window: Window, form: Form) -> LoneChunk:
    """Loads a chunk's inputs, and finds its norms."""
    inputs, norms = allocate_inputs(tokens), allocate_norms([CHUNK])
    fetch_inputs(inputs, tokens, window)
    parameters, spans = load_parameters(tokens, window), make_spans()
    async_copy.wait_group(0)
    barrier()
    find_norms(norms, inputs, tokens, parameters.beta, window.rows, form.SOLVE_PARTS == 2)
    return LoneChunk(inputs, parameters, norms, spans, window.rows)


@gluon.jit
def prepare_chunk(chunk: LoneChunk, tokens: Tokens, targets: OperandTargets, form: Form) -> None:
    inputs, parameters, norms, spans, rows = chunk
    first = take_tile(inputs, 0, activate_tile(inputs.g, 0, tokens.gates, parameters, rows), spans)
    second = take_tile(inputs, TILE, activate_tile(inputs.g, TILE, tokens.gates, parameters, rows), spans)
    products, lower = allocate_products(), allocate_lower(form)
    keys = decay_tiles(first, second, norms, products, targets, form, False)
    sum_products(products, norms, lower, targets, form)
    solve_writes(lower, norms, as_right(keys), targets, form)
