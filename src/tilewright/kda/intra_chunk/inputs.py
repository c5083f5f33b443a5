"""Brings a chunk's inputs to shared memory, and its small inputs to registers, without waiting for any."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.gates import load_bias, load_log_rate
from tilewright.kda.common.segments import claim_block
from tilewright.kda.intra_chunk.slices import CHUNK, DIM, GATES
from tilewright.primitives.copy_layout import copy_layout
from tilewright.primitives.gluon import async_load, pinned
from tilewright.primitives.strided import Strided, element, rows_on, tile_of
from tilewright.primitives.varlen import Sequences, Span
from tilewright.primitives.warp_matrices import WARPS

KEYS_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=64, element_bitwidth=16, rank=2))
GATES_SHARED = gl.constexpr(gl.SwizzledSharedLayout(16, 2, 4, [1, 0]))
TOKENS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])))
"""The layout of a vector with one number for each token.

A warp has 8 tokens, spread as the rows of a matrix are.
"""


class Window(NamedTuple):
    """The input rows of one chunk of one head."""

    batch: gl.tensor
    start: gl.tensor
    rows: gl.tensor
    """Until its sequence's end."""
    head: gl.tensor
    key_start: gl.tensor
    """Where q and k start, which differs if they have been copied."""


class SharedInputs(NamedTuple):
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    g: gl.shared_memory_descriptor


class TokenParameters(NamedTuple):
    """The gate's parameters and each token's beta, before any activation."""

    log_rate: gl.tensor
    bias: gl.tensor
    beta: gl.tensor


@gluon.jit
def allocate_inputs(tokens: Tokens) -> SharedInputs:
    return SharedInputs(
        gl.allocate_shared_memory(tokens.k.data.dtype.element_ty, [CHUNK, DIM], KEYS_SHARED),
        gl.allocate_shared_memory(tokens.k.data.dtype.element_ty, [CHUNK, DIM], KEYS_SHARED),
        allocate_gates(tokens, [CHUNK, DIM]),
    )


@gluon.jit
def allocate_gates(tokens: Tokens, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    GIVEN: gl.constexpr = tokens.gates.g.data.dtype.element_ty
    KEPT: gl.constexpr = gl.float32 if gl.float64 == GIVEN else GIVEN
    return gl.allocate_shared_memory(KEPT, SHAPE, GATES_SHARED)


@gluon.jit
def fetch_inputs(inputs: SharedInputs, tokens: Tokens, window: Window) -> None:
    q, k, g = locate_inputs(tokens, window)
    fetch(inputs.q, q, tokens.q, window.rows)
    fetch(inputs.k, k, tokens.k, window.rows)
    fetch(inputs.g, g, tokens.gates.g, window.rows)
    async_copy.commit_group()


@gluon.jit
def locate_inputs(tokens: Tokens, window: Window) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Where `fetch` finds q, k and g."""
    key_head = window.head // tokens.group.to(gl.int32)
    return (
        locate(tokens.q, window.batch, window.key_start, key_head),
        locate(tokens.k, window.batch, window.key_start, key_head),
        locate(tokens.gates.g, window.batch, window.start, window.head),
    )


@gluon.jit
def load_parameters(tokens: Tokens, window: Window) -> TokenParameters:
    channel = gl.arange(0, DIM, gl.SliceLayout(0, GATES))[None, :]
    rate, bias = load_log_rate(tokens.gates, window.head), load_bias(tokens.gates, window.head, channel, DIM)
    return TokenParameters(rate, bias, load_betas(locate_betas(tokens, window), window.rows))


@gluon.jit
def locate_betas(tokens: Tokens, window: Window) -> gl.tensor:
    return element(
        tokens.betas.beta, window.batch, window.start + gl.arange(0, CHUNK, TOKENS), window.head, 0
    )


@gluon.jit
def load_betas(source: gl.tensor, rows: gl.tensor) -> gl.tensor:
    return gl.load(source, gl.arange(0, CHUNK, TOKENS) < rows)


@gluon.constexpr_function
def in_vectors(vector: int, dtype: gl.dtype) -> bool:
    return vector > 1 and dtype != gl.float64


@gluon.jit
def locate(x: Strided, batch: gl.tensor, start: gl.tensor, head: gl.tensor) -> gl.tensor:
    """Points at each thread's first vector of a chunk, or if there are no vectors at the chunk's start."""
    if in_vectors(x.strides.vector, x.data.dtype.element_ty):
        row, channel = coordinates(x.data.dtype.element_ty, True)
        return tile_of(x, batch, start, head, pinned(row % x.strides.vector), channel)
    else:
        return element(x, batch, start, head, 0)


@gluon.jit
def fetch(buffer: gl.shared_memory_descriptor, source: gl.tensor, x: Strided, rows: gl.tensor) -> None:
    """Starts to copy a chunk from where `locate` points. It takes `rows`, and the rest become zeros."""
    VECTORS: gl.constexpr = in_vectors(x.strides.vector, x.data.dtype.element_ty)
    row, channel = coordinates(buffer.dtype, VECTORS)
    if VECTORS:
        # A thread's rows are constants apart, which makes each further address one addition.
        own, onward = pinned(row % x.strides.vector), row // x.strides.vector * x.strides.vector
        async_load(buffer, rows_on(source, x, onward), mask=onward < rows - own)
    else:
        source = rows_on(source + pinned(channel) * x.strides.channel, x, pinned(row))
        buffer.store(gl.load(source, mask=row < rows, other=0.0).to(buffer.dtype))


@gluon.jit
def coordinates(dtype: gl.constexpr, VECTORS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A chunk's rows and channels, laid out so that a warp's accesses coalesce.

    Without vectors, lanes run along tokens: that is the unit stride of a convolution's output.
    """
    if VECTORS:
        layout: gl.constexpr = copy_layout([CHUNK, DIM], dtype, GATES_SHARED, WARPS)
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [1, 4], [1, 0])  # type: ignore[no-redef]
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, layout))
    channel = gl.arange(0, DIM, gl.SliceLayout(0, layout))
    return row[:, None], channel[None, :]


@gluon.jit
def claim_rows(
    sequences: Sequences, tokens: Tokens, out: gl.tensor, chunk_index: gl.tensor, head: gl.tensor
) -> Span:
    row, channel = coordinates(gl.bfloat16, True)
    return claim_block(
        sequences, out + head * DIM, tokens.heads * DIM, chunk_index, pinned(row), channel, DIM
    )
