"""The on-chip kernel, whose four warpgroups form a pipeline of chunks."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.decays import allocate_products
from tilewright.kda.intra_chunk.slices import Form
from tilewright.kda.prefill.hopper.on_chip.feed import InputMaps, feed_segments
from tilewright.kda.prefill.hopper.on_chip.prepare import decay_segments, solve_segments
from tilewright.kda.prefill.hopper.on_chip.scan import scan_segments
from tilewright.kda.prefill.hopper.on_chip.stages import allocate_role_barriers, allocate_stages
from tilewright.kda.prefill.hopper.sync_flags import NEXT_WORKER
from tilewright.kda.prefill.hopper.work_table import WHOLE, Duty, Tables, load_workers
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait


@gluon.jit
def kda_on_chip(
    q_map: gl.tensor,
    k_map: gl.tensor,
    v_map: gl.tensor,
    tokens: Tokens,
    out: gl.tensor,
    states: States,
    handed: gl.tensor,
    pass_: WorkspacePass,
    tables: Tables,
    form: Form,
) -> None:
    """Prepares and scans the chunks of one worker, on a persistent grid of one CTA for each multiprocessor.

    A chunk stays in one stage of shared memory while four warpgroups take it in turn: one feeds, one decays,
    one solves and one scans. Only the first three know the gate. The scan gets the registers that they leave.
    """
    stages, products = allocate_stages(tokens), allocate_products()
    barriers = allocate_role_barriers(stages.v.shape[0])
    pdl_wait(True)
    pdl_launch_dependents(True)
    workers, worker = load_workers(tables), gl.atomic_add(tables.sync_flags + NEXT_WORKER, 1, sem="relaxed")
    if worker >= workers.total:
        return
    duty, maps = Duty(worker, gl.to_tensor(WHOLE), gl.to_tensor(0)), InputMaps(q_map, k_map, v_map)
    gl.warp_specialize(
        [
            (scan_segments, (stages, barriers, out, states, handed, pass_, workers, duty, form)),
            (feed_segments, (stages, barriers, maps, tokens, states, workers, duty, form)),
            (decay_segments, (stages, barriers, products, states, handed, workers, duty, form)),
            (solve_segments, (stages, barriers, products, handed, workers, duty, form)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[80, 144, 80],  # with fewer than 208 for the scan, ptxas serialises its wgmmas
    )
