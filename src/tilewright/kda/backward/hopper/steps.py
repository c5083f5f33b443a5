"""One chunk of either scan, for 64 rows of the transposed state or of its gradient.

Forwards, a step is the forward pass's without the output, and turns its tile of v into u. In reverse it is
that step's transpose, and turns its tile of the output's gradient into dv. With a gate for each channel:

    u = solve @ v + w @ S                y = qk.T @ do + k @ dS;    dv = solve.T @ y
    S = decay * S + k.T @ u              dS = decay * dS + q.T @ do + w.T @ y

With a gate for each head, q and k are raw, and have the factors of `prefill/hopper/per_head`:

    u = solve @ (v + recall * (k @ S))   dv = solve.T @ (qk.T @ do + write * (k @ dS))
    S = decay * S + k.T @ (write * u)    dS = decay * dS + q.T @ (read * do) + k.T @ (recall * dv)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewright.kda.intra_chunk.slices import CHUNK
from tilewright.kda.prefill.hopper.operands import WIDTH, SharedOperands
from tilewright.kda.prefill.hopper.per_head.step import as_row
from tilewright.kda.prefill.hopper.step import BY_TOKEN, STATE, as_left
from tilewright.primitives.gluon import late_zero, widened

RECALL, READ, WRITE, WHOLE = (gl.constexpr(n) for n in (0, CHUNK.value, 2 * CHUNK.value, 4 * CHUNK.value - 1))
"""With a gate for each head, where a chunk's `decay` holds three vectors, and log2 of its whole decay."""


@gluon.jit
def step_forwards(state: gl.tensor, chunk: SharedOperands, tile: gl.shared_memory_descriptor) -> gl.tensor:
    u = times_solve(tile.permute([1, 0]), chunk, True)
    decay, held = as_row(chunk.decay, STATE), as_left(state, BY_TOKEN)
    u = warpgroup_mma(held, chunk.w.permute([1, 0]), u, is_async=True)
    state = gl.fma(state, decay, late_zero())  # or ptxas would put this before the product that hides it
    u = as_left(warpgroup_mma_wait(0, deps=[u, held])[0], STATE)
    state = warpgroup_mma(u, chunk.k, state, is_async=True)
    tile.permute([1, 0]).store(u)
    return warpgroup_mma_wait(0, deps=[state, u])[0]


@gluon.jit
def step_in_reverse(
    d_state: gl.tensor, chunk: SharedOperands, tile: gl.shared_memory_descriptor
) -> gl.tensor:
    y = product(tile.permute([1, 0]), chunk.qk)
    decay, held = as_row(chunk.decay, STATE), as_left(d_state, BY_TOKEN)
    y = warpgroup_mma(held, chunk.k.permute([1, 0]), y, is_async=True)
    d_state = gl.fma(d_state, decay, late_zero())
    d_state = warpgroup_mma(tile.permute([1, 0]), chunk.q, d_state, is_async=True)
    y = warpgroup_mma_wait(1, deps=[y, held])[0]
    rounded = as_left(y, BY_TOKEN)
    d_v = times_solve(rounded, chunk, False)
    d_state = warpgroup_mma(as_left(y, STATE), chunk.w, d_state, is_async=True)
    tile.permute([1, 0]).store(warpgroup_mma_wait(1, deps=[d_v]).to(tile.dtype))
    return warpgroup_mma_wait(0, deps=[d_state, rounded])[0]


@gluon.jit
def step_forwards_on_raw_keys(
    state: gl.tensor, chunk: SharedOperands, tile: gl.shared_memory_descriptor
) -> gl.tensor:
    decay, held = whole_decay(chunk), as_left(state, BY_TOKEN)
    recalled = product(held, chunk.k.permute([1, 0]))
    state = gl.fma(state, decay, late_zero())
    v, recall = widened(tile.permute([1, 0]).load(BY_TOKEN)), factor(chunk, RECALL)
    u = solved(gl.fma(warpgroup_mma_wait(0, deps=[recalled, held])[0], recall, v), chunk, True)
    written = as_left(u * factor(chunk, WRITE), STATE)
    state = warpgroup_mma(written, chunk.k, state, is_async=True)
    tile.permute([1, 0]).store(u.to(tile.dtype))
    return warpgroup_mma_wait(0, deps=[state, written])[0]


@gluon.jit
def step_in_reverse_on_raw_keys(
    d_state: gl.tensor, chunk: SharedOperands, tile: gl.shared_memory_descriptor
) -> gl.tensor:
    y = product(tile.permute([1, 0]), chunk.qk)
    decay, held = whole_decay(chunk), as_left(d_state, BY_TOKEN)
    written = product(held, chunk.k.permute([1, 0]))
    d_state = gl.fma(d_state, decay, late_zero())
    read = as_left(widened(tile.permute([1, 0]).load(BY_TOKEN)) * factor(chunk, READ), STATE)
    y, written, _ = warpgroup_mma_wait(0, deps=[y, written, held])
    d_v = solved(gl.fma(written, factor(chunk, WRITE), y), chunk, False)
    recalled = as_left(d_v * factor(chunk, RECALL), STATE)
    d_state = warpgroup_mma(read, chunk.q, d_state, is_async=True)
    d_state = warpgroup_mma(recalled, chunk.k, d_state, is_async=True)
    tile.permute([1, 0]).store(d_v.to(tile.dtype))
    return warpgroup_mma_wait(0, deps=[d_state, read, recalled])[0]


@gluon.jit
def product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """Starts a product that has a column for each token."""
    zero = gl.zeros([WIDTH, CHUNK], gl.float32, BY_TOKEN)
    return warpgroup_mma(left, right, zero, use_acc=False, is_async=True)


@gluon.jit
def solve_part(
    chunk: SharedOperands, PART: gl.constexpr, FORWARDS: gl.constexpr
) -> gl.shared_memory_descriptor:
    return chunk.solve[PART].permute([1, 0]) if FORWARDS else chunk.solve[PART]


@gluon.jit
def times_solve(left: gl.tensor, chunk: SharedOperands, FORWARDS: gl.constexpr) -> gl.tensor:
    """Starts the product with all parts of the solve, or in reverse with their transposes."""
    result = product(left, solve_part(chunk, 0, FORWARDS))
    if len(chunk.solve) == 2:
        result = warpgroup_mma(left, solve_part(chunk, 1, FORWARDS), result, is_async=True)
    return result


@gluon.jit
def solved(y: gl.tensor, chunk: SharedOperands, FORWARDS: gl.constexpr) -> gl.tensor:
    """A solve in two parts also gets what rounding took from y, since on a repeated key the terms cancel."""
    result = times_solve(as_left(y, BY_TOKEN), chunk, FORWARDS)
    if len(chunk.solve) == 2:
        rest = as_left(y - y.to(gl.bfloat16).to(gl.float32), BY_TOKEN)
        result = warpgroup_mma(rest, solve_part(chunk, 0, FORWARDS), result, is_async=True)
    return warpgroup_mma_wait(0, deps=[result])


@gluon.jit
def factor(chunk: SharedOperands, FIRST: gl.constexpr) -> gl.tensor:
    return as_row(chunk.decay.slice(FIRST, CHUNK), BY_TOKEN)


@gluon.jit
def whole_decay(chunk: SharedOperands) -> gl.tensor:
    return gl.exp2(as_row(chunk.decay.slice(WHOLE, 1), STATE))
