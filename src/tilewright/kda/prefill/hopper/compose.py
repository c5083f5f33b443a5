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


@triton.jit
def kda_compose(handed: tl.tensor, tables: Tables, PDL: tl.constexpr) -> None:
    """Composes the workers' affine maps, with a program for each worker and `STATE_ROWS` rows of the state.

    Only a worker that opened its sequence has the true state, so only its programs pass one along. They stop
    at a worker that overshoots: where a repeated key can flip the state's sign, a map's rounding errors add
    up instead of fading. From there on, the closing scan hands the state from worker to worker.
    """
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    workers, flags = load_workers(tables), tables.sync_flags
    opener, part = tl.program_id(0) // (DIM // STATE_ROWS), tl.program_id(0) % (DIM // STATE_ROWS)
    if (workers.split != 0) & (opener < workers.total) & (tl.load(flags + SPANNED + opener) == 0):
        later = tl.arange(0, MAX_WORKERS)
        composed = (tl.load(flags + SPANNED + later) != 0) & (tl.load(flags + OVERSHOT + later) == 0)
        end = tl.min(tl.where((later > opener) & ~composed, later, MAX_WORKERS))
        for half in tl.static_range(2):
            tl.store(flags + STATE_READY + 2 * later + half, 1, (later >= opener) & (later < end))
        value, key = part * STATE_ROWS + tl.arange(0, STATE_ROWS)[None, :], tl.arange(0, DIM)[:, None]
        state = tl.load(handed_state(handed, opener, value, key))
        for worker in range(opener + 1, end):
            matrix = tl.load(handed_state(handed, worker, DIM + key.T, key))
            offset = handed_state(handed, worker, value, key)
            state = tl.dot(matrix, state, input_precision="tf32x3") + tl.load(offset)
            tl.store(offset, state)
