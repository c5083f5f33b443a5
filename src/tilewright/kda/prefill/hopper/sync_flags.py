"""The sync flags: words in global memory through which the CTAs of a pass tell each other how far they are.

A CTA only ever waits for one that is already running, so none can starve, whatever else shares the GPU:

- A scan may wait for prepared chunks. It is launched only once every CTA of preparation has started.
- Any scan waits for a state from the worker before its own. Workers are drawn in order, by CTAs that run.
- Preparation waits for room in a worker's ring, but only while that worker runs and waits for no state.
  Work indices are drawn in order, so the earliest that is unprepared never waits for a later one.

A chunk and a handed state are published with a release, and taken with an acquire. Two orderings have no
such pair:

- Such a scan reads its table, the cleared flags and the call's inputs before any `griddepcontrol.wait`.
  But every CTA of preparation waits before it launches its dependents. So before a scanning CTA starts,
  `kda_schedule` and all earlier work in the stream have completed, and their writes have been performed.
  The scan's first access is an acquire, so no later load is served by an older line of its L1.
- A place in the ring is freed with a relaxed store, since a fence would cost the storing warp a step. The
  store publishes no data: only a write after a read must be prevented. It is issued after the `full` barrier
  has counted TMA's bytes, so it depends on those reads, and preparation's writes depend on its load of the
  limit. If TMA read one of those writes, the dependencies would form a cycle, which the "no thin air" axiom
  of PTX's memory model forbids.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.prefill.hopper import plan
from tilewright.kda.prefill.hopper.costs import MAX_WORKERS

LINE = tl.constexpr(plan.LINE_WORDS)
NEXT_WORK_INDEX, LEAVERS, NEXT_WORKER = (tl.constexpr(plan.LINE_WORDS * n) for n in range(3))
"""Counters. There is a `NEXT_WORKER` for each launch of the scan."""
STATE_READY, SPANNED, OVERSHOT, LIMITS = (tl.constexpr(MAX_WORKERS * n) for n in (1, 3, 4, 5))
"""The offsets of four arrays with entries for each worker.

`STATE_READY` says whether each half of its state is handed on, `SPANNED` whether it lies within one
sequence, and `OVERSHOT` whether any of its tokens has `beta |k|^2` past 1. `LIMITS` has, for each half, the
first step that has no room in the ring yet, or 0 if nobody is to wait for it.
"""
PREPARED = tl.constexpr(plan.SYNC_WORDS)
"""The offset of a flag for each step of each worker: 0 until its chunk is prepared, and then its place.

With a gate for each head, the flags are those of `per_head.scratch.flag_of` instead.
"""
IN_RING, IN_OWN_PLACE = tl.constexpr(1), tl.constexpr(2)

DRAW = tl.constexpr("""{ .reg .pred p; .reg .b32 t; mov.b32 t, %tid.x; setp.lt.u32 p, t, $2; mov.b32 $0, 0;
@p atom.relaxed.gpu.global.inc.u32 $0, [$1], 0x7fffffff; }""")
"""ptxas would turn an `add` into a sum over the warp, which waits for it at once."""
READ_LIMITS = tl.constexpr("""{ .reg .pred p; .reg .b32 t; mov.b32 t, %tid.x; setp.lt.u32 p, t, 32;
mov.b64 $0, 0; @p ld.relaxed.gpu.global.b64 $0, [$1]; }""")
SIGNAL = tl.constexpr("""{ .reg .pred p; .reg .b32 t; mov.b32 t, %tid.x; and.b32 t, t, 127;
setp.eq.b32 p, t, 32; @p st.release.gpu.global.b32 [$1], $2; } // $0""")
LOOK_AHEAD = tl.constexpr("""{ .reg .pred p; .reg .b32 t; .reg .b64 a; mov.b32 t, %laneid; min.s32 t, t, $3;
mad.wide.s32 a, t, 4, $2; ld.acquire.gpu.global.b32 t, [a];
setp.ne.b32 p, t, 0; vote.sync.ballot.b32 $0, p, -1;
setp.eq.b32 p, t, 1; vote.sync.ballot.b32 $1, p, -1; }""")


class Outlook(NamedTuple):
    """Masks over the next 32 steps of a worker."""

    prepared: gl.tensor
    in_ring: gl.tensor


@gluon.jit
def leaves_multiprocessor(sync_flags: gl.tensor, vacated: gl.tensor, CTAS_EACH: gl.constexpr) -> gl.tensor:
    """Whether a CTA of preparation is to end at once, and so make room for the scan."""
    multiprocessor = gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], gl.int32, is_pure=True, pack=1)
    leaves = multiprocessor < vacated
    if leaves:
        # Beside other kernels, every CTA could start where it should leave.
        most_leavers = (gl.num_programs(0) + CTAS_EACH * vacated) // 2
        leaves = gl.atomic_add(sync_flags + LEAVERS, 1, sem="relaxed") < most_leavers
    return leaves


@gluon.jit
def draw_work_index(sync_flags: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    """Only the first thread gets it, and none waits until it is used."""
    arguments = [sync_flags + NEXT_WORK_INDEX, gl.cast(wanted, gl.int32)]
    return gl.inline_asm_elementwise(DRAW, "=&r,l,r", arguments, gl.int32, False, 1)


@gluon.jit
def signal(flag: gl.tensor, value: gl.tensor) -> None:
    """Publishes all that the warpgroup stored before its last barrier. Its second warp waits for that."""
    gl.inline_asm_elementwise(SIGNAL, "=r,l,r", [flag, gl.to_tensor(value)], gl.int32, False, 1)


@triton.jit
def await_signal(flag: tl.tensor) -> None:
    signalled = tl.cast(0, tl.int32)
    while signalled == 0:
        READ: tl.constexpr = "ld.acquire.gpu.global.b32 $0, [$1];"
        signalled = tl.inline_asm_elementwise(READ, "=r,l", [flag], tl.int32, False, 1)


@gluon.jit
def await_chunk(outlook: Outlook, flag: gl.tensor, later: gl.tensor) -> Outlook:
    """Moves one warp on by a step, and waits for that chunk.

    The same load shows how the `later` ones stand.
    """
    prepared, in_ring = outlook.prepared >> 1, outlook.in_ring >> 1
    while prepared & 1 == 0:
        prepared, in_ring = gl.inline_asm_elementwise(
            LOOK_AHEAD, "=r,=r,l,r", [flag, later], (gl.uint32, gl.uint32), False, 1
        )
        gl.inline_asm_elementwise("fence.proxy.async.global; // $0", "=r", [], gl.int32, False, 1)  # for TMA
    return Outlook(prepared, in_ring)


@triton.jit
def set_limit(sync_flags: tl.tensor, worker: tl.tensor, half: tl.tensor, step: tl.tensor) -> None:
    arguments = [sync_flags + LIMITS + LINE * worker + half, tl.cast(step, tl.int32)]
    tl.inline_asm_elementwise(
        "st.relaxed.gpu.global.b32 [$1], $2; // $0", "=r,l,r", arguments, tl.int32, False, 1
    )


@triton.jit
def read_limits(sync_flags: tl.tensor, worker: tl.tensor) -> tl.tensor:
    """Reads both halves' ring limits in one 64-bit load.

    Only the first warp reads them, and the others get 0.
    """
    return tl.inline_asm_elementwise(
        READ_LIMITS, "=&l,l", [sync_flags + LIMITS + LINE * worker], tl.int64, False, 1
    )


@triton.jit
def await_room(
    sync_flags: tl.tensor, worker: tl.tensor, step: tl.tensor, reuses: tl.tensor, limits: tl.tensor
) -> tl.tensor:
    """Says where the chunk goes. `reuses` is false in the ring's first lap.

    The limits were read ahead, which hides their latency.
    """
    limit = lesser_half(limits)
    while reuses & (limit != 0) & (limit <= step):
        limit = lesser_half(read_limits(sync_flags, worker))
    return tl.where(~reuses | (limit != 0), IN_RING, IN_OWN_PLACE)


@triton.jit
def lesser_half(x: tl.tensor) -> tl.tensor:
    return tl.minimum(x.to(tl.int32), (x >> 32).to(tl.int32))
