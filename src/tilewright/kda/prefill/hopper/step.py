"""One chunk of the scan.

A warpgroup keeps 64 rows of the transposed state, [V, K], in float32 accumulators, and feeds them
to wgmma from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mma_v2,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewright.kda.intra_chunk.slices import CHUNK, DIM, OperandTargets
from tilewright.kda.prefill.hopper.operands import WIDTH, SharedOperands
from tilewright.primitives.gluon import barrier, late_zero, pinned, reinterpret
from tilewright.primitives.warp_matrices import masked

STATE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM.value, 16]))
BY_TOKEN = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CHUNK.value, 16]))
VALUE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def scan_chunk(
    state: gl.tensor,
    chunk: SharedOperands,
    v: gl.shared_memory_descriptor,
    o: gl.shared_memory_descriptor,
    HURRIED: gl.constexpr,
) -> gl.tensor:
    """The three equations of `operands.py`, transposed. Only `u` and the update depend on each other.

    A `HURRIED` step decays the state while the products read it. Any other reads half of the keys at a time,
    and decays afterwards, which saves 48 registers. The sums are the same, and in the same order.
    """
    state = warpgroup_mma_wait(0, deps=[state])  # nothing is in flight, but ptxas would add waits of its own
    u = gl.zeros([WIDTH, CHUNK], gl.float32, BY_TOKEN)
    output = u
    for n in gl.static_range(len(chunk.solve)):
        u = warpgroup_mma(v.permute([1, 0]), chunk.solve[n].permute([1, 0]), u, use_acc=n > 0, is_async=True)
    if HURRIED:
        decay = chunk.decay.load(gl.SliceLayout(0, STATE))
        held = as_left(state, BY_TOKEN)
        u = warpgroup_mma(held, chunk.w.permute([1, 0]), u, is_async=True)
        later = late_zero()  # or ptxas would put the decay before the products that hide it
        output = warpgroup_mma(held, chunk.q.permute([1, 0]), output, use_acc=False, is_async=True)
        state = gl.fma(state, decay[None, :], later)
        u = warpgroup_mma_wait(1, deps=[u])
    else:
        sides = state.reshape(WIDTH, 2, DIM // 2).permute(0, 2, 1).split()
        for n in gl.static_range(2):
            held = as_left(sides[n], BY_TOKEN)
            w, q = chunk.w.slice(n * DIM // 2, DIM // 2, dim=1), chunk.q.slice(n * DIM // 2, DIM // 2, dim=1)
            u = warpgroup_mma(held, w.permute([1, 0]), u, is_async=True)
            output = warpgroup_mma(held, q.permute([1, 0]), output, use_acc=n > 0, is_async=True)
            u, output, _ = warpgroup_mma_wait(0, deps=[u, output, held])
        state = gl.fma(state, chunk.decay.load(gl.SliceLayout(0, STATE))[None, :], late_zero())
    output = warpgroup_mma(as_left(u, BY_TOKEN), chunk.qk.permute([1, 0]), output, is_async=True)
    state = warpgroup_mma(as_left(u, STATE), chunk.k, state, is_async=True)
    output = (
        warpgroup_mma_wait(1, deps=[output, held])[0] if HURRIED else warpgroup_mma_wait(1, deps=[output])
    )
    o.permute([1, 0]).store(output.to(o.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def as_left(accumulator: gl.tensor, PRODUCT: gl.constexpr) -> gl.tensor:
    """An accumulator as wgmma's left operand. The layouts agree, so nothing moves between threads.

    `.to` converts singly. ptxas pairs those up only sometimes, and otherwise the scan is a tenth slower.
    """
    pairs = gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [accumulator], gl.bfloat16, True, 2
    )
    return gl.convert_layout(pairs, gl.DotOperandLayout(0, PRODUCT, 2))


@gluon.jit
def half_step(
    state: gl.tensor, chunk: SharedOperands, v: gl.shared_memory_descriptor, targets: OperandTargets
) -> gl.tensor:
    """The state after the chunk's first 16 tokens. It is seldom wanted, so this takes no care for speed."""
    WARPS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, WARPS, 2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, WARPS, 2)
    before, u = gl.convert_layout(state, WARPS), gl.zeros([WIDTH, CHUNK // 2], gl.float32, WARPS)
    for n in gl.static_range(len(chunk.solve)):
        u = mma_v2(
            v.permute([1, 0]).load(LEFT).to(gl.bfloat16),
            chunk.solve[n].slice(0, CHUNK // 2).permute([1, 0]).load(RIGHT),
            u,
        )
    held = gl.convert_layout(before.to(gl.bfloat16), LEFT)
    u = mma_v2(held, chunk.w.slice(0, CHUNK // 2).permute([1, 0]).load(RIGHT), u)
    token = gl.arange(0, CHUNK // 2, gl.SliceLayout(1, RIGHT))
    key = gl.arange(0, DIM, gl.SliceLayout(0, RIGHT))
    k = gl.load(targets.halfway_k + (pinned(token)[:, None] * DIM + key[None, :]), cache_modifier=".cg")
    decay = gl.load(targets.halfway_decay + gl.arange(0, DIM, gl.SliceLayout(0, WARPS)), cache_modifier=".cg")
    after = mma_v2(gl.convert_layout(u.to(gl.bfloat16), LEFT), k, before * decay[None, :])
    return gl.convert_layout(after, STATE)


@gluon.jit
def clear_tail(tile: gl.shared_memory_descriptor, rows: gl.tensor) -> None:
    """What follows a sequence may be NaN, and 0 * NaN is NaN."""
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, VALUE_ROWS))[:, None]
    tile.store(masked(tile.load(VALUE_ROWS), row % CHUNK < rows))


@gluon.jit
def in_bfloat16(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Converts it in place."""
    SHARED: gl.constexpr = tile.layout
    ROWS: gl.constexpr = tile.shape[0]
    COLUMNS: gl.constexpr = tile.shape[1]
    values = reinterpret(tile, gl.bfloat16, [ROWS, COLUMNS], SHARED)
    if tile.dtype != gl.bfloat16:
        values.store(tile.load(VALUE_ROWS).to(gl.bfloat16))
        fence_async_shared()
        barrier()
    return values
