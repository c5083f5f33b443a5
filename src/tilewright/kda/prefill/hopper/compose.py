"""Where workers split a sequence: from each worker's affine map of the state, the state that it ends with."""

import triton
import triton.language as tl

from tilewright.kda.intra_chunk import plan
from tilewright.kda.prefill.hopper import costs
from tilewright.kda.prefill.hopper.segments import handed_state
from tilewright.kda.prefill.hopper.sync_flags import OVERSHOT, SPANNED, STATE_READY
from tilewright.kda.prefill.hopper.work_table import Tables, load_workers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait

DIM, MAX_WORKERS = tl.constexpr(plan.DIM), tl.constexpr(costs.MAX_WORKERS)
STATE_ROWS = tl.constexpr(16)
"""The rows of the transposed state that one program of `kda_compose` carries."""
PARTS = tl.constexpr(plan.DIM // STATE_ROWS.value)


@triton.jit
def kda_compose(handed: tl.tensor, tables: Tables, PDL: tl.constexpr) -> None:
    """Composes the workers' affine maps, on a persistent grid. `PARTS` programs take each chain of them.

    Only a worker that opened its sequence has the true state, so a chain starts after such a one. It stops
    at a worker that overshoots: where a repeated key can flip the state's sign, a map's rounding errors add
    up instead of fading. From there on, the closing scan hands the state from worker to worker.
    """
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    workers, flags, index = load_workers(tables), tables.sync_flags, tl.arange(0, MAX_WORKERS)
    spanned = tl.load(flags + SPANNED + index) != 0
    composed = spanned & (tl.load(flags + OVERSHOT + index) == 0)
    if workers.split != 0:
        if tl.program_id(0) == 0:
            mark_ready(flags, index, ~spanned)
        firsts = composed & (tl.load(flags + SPANNED + index - 1, index > 0, 1) == 0)
        ranks, part = tl.cumsum(firsts.to(tl.int32)), tl.program_id(0) % PARTS
        for chain in range(tl.program_id(0) // PARTS, tl.max(ranks), tl.num_programs(0) // PARTS):
            first = tl.sum((ranks <= chain).to(tl.int32))
            end = tl.min(tl.where((index > first) & ~composed, index, MAX_WORKERS))
            mark_ready(flags, index, (index >= first) & (index < end))
            pass_state(handed, first, end, part)


@triton.jit
def mark_ready(flags: tl.tensor, worker: tl.tensor, mask: tl.tensor) -> None:
    for half in tl.static_range(2):
        tl.store(flags + STATE_READY + 2 * worker + half, 1, mask)


@triton.jit
def pass_state(handed: tl.tensor, first: tl.tensor, end: tl.tensor, part: tl.tensor) -> None:
    """Takes a part of the state that worker `first` is handed through the maps up to worker `end`."""
    value, key = part * STATE_ROWS + tl.arange(0, STATE_ROWS)[None, :], tl.arange(0, DIM)[:, None]
    state = tl.load(handed_state(handed, first - 1, value, key))
    for worker in range(first, end):
        matrix = tl.load(handed_state(handed, worker, DIM + key.T, key))
        offset = handed_state(handed, worker, value, key)
        state = tl.dot(matrix, state, input_precision="tf32x3") + tl.load(offset)
        tl.store(offset, state)
