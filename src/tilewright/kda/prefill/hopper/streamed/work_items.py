"""How a CTA of preparation finds its next chunk.

A *work index* is the position of an entry in the work table. The indices count through every worker's first
step, and then every worker's second, which is the order in which the scan will want the chunks.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.intra_chunk.inputs import Window
from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.operands import FLAT
from tilewright.kda.prefill.hopper.sync_flags import NEXT_WORK_INDEX, draw_work_index, leaves_multiprocessor
from tilewright.kda.prefill.hopper.work_table import BATCH, ENTRY_WORDS, HEAD, KEY_START, ROWS, START, Workers
from tilewright.primitives.gluon import from_lane

PREPARERS = gl.constexpr(costs.PREPARERS)
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))

READ_ENTRY = gl.constexpr("""{ .reg .b32 t; .reg .b64 a; mov.b32 t, %laneid; and.b32 t, t, 15;
mad.wide.u32 a, t, 4, $1; ld.global.cg.b32 $0, [a]; }""")


class WorkItem(NamedTuple):
    exists: gl.tensor
    entry: gl.tensor
    """The item's entry, with one word in each thread.

    Scalars would go to uniform registers, and be waited for at once.
    """


@gluon.jit
def first_work_index(workers: Workers) -> gl.tensor:
    """Draws a CTA's first work index, or one past the last if it leaves its multiprocessor to the scan."""
    work_index = workers.entries
    if not leaves_multiprocessor(workers.sync_flags, workers.vacated, PREPARERS):
        work_index = gl.atomic_add(workers.sync_flags + NEXT_WORK_INDEX, 1, sem="relaxed")
    return work_index


@gluon.jit
def draw_after(item: WorkItem, workers: Workers) -> gl.tensor:
    """Draws the work index that follows an item, for the first thread."""
    return draw_work_index(workers.sync_flags, item.exists)


@gluon.jit
def read_item(workers: Workers, work_index: gl.tensor) -> WorkItem:
    """Past the last entry it reads the one before the first, so that an empty table has one to read."""
    exists = work_index < workers.entries
    entry = workers.work_table + gl.where(exists, work_index, -1) * ENTRY_WORDS
    return WorkItem(exists, gl.inline_asm_elementwise(READ_ENTRY, "=r,l", [entry], gl.int32, False, 1))


@gluon.jit
def word(item: WorkItem, WORD: gl.constexpr) -> gl.tensor:
    return from_lane(item.entry, WORD)


@gluon.jit
def window_of(item: WorkItem) -> Window:
    item = WorkItem(item.exists, gl.where(item.exists, item.entry, 0))
    return Window(
        word(item, BATCH), word(item, START), word(item, ROWS), word(item, HEAD), word(item, KEY_START)
    )


@gluon.jit
def allocate_mailbox() -> gl.shared_memory_descriptor:
    """Allocates shared memory through which the first thread hands a scalar to all the others."""
    return gl.allocate_shared_memory(gl.int32, [128], FLAT)


@gluon.jit
def post(mailbox: gl.shared_memory_descriptor, value: gl.tensor) -> None:
    mailbox.store(value + gl.zeros([128], gl.int32, THREADS))


@gluon.jit
def collect(mailbox: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.sum(mailbox.slice(0, 1).load(THREADS), 0)
