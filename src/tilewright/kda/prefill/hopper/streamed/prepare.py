"""Persistent CTAs prepare chunks, and announce each to its worker."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tilewright.kda.common.arguments import Tokens
from tilewright.kda.intra_chunk.decays import activate_tile, allocate_products, decay_tiles, take_tile
from tilewright.kda.intra_chunk.inputs import allocate_inputs, fetch_inputs, load_parameters
from tilewright.kda.intra_chunk.norms import allocate_norms, find_norms
from tilewright.kda.intra_chunk.slices import CHUNK
from tilewright.kda.intra_chunk.solve import allocate_lower, solve_writes, sum_products
from tilewright.kda.intra_chunk.spans import make_spans
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch, targets_at
from tilewright.kda.prefill.hopper.streamed.work_items import (
    allocate_mailbox,
    collect,
    draw_after,
    first_work_index,
    post,
    read_item,
    window_of,
    word,
)
from tilewright.kda.prefill.hopper.sync_flags import (
    IN_OWN_PLACE,
    IN_RING,
    OVERSHOT,
    PREPARED,
    await_room,
    read_limits,
    signal,
)
from tilewright.kda.prefill.hopper.work_table import (
    HALFWAY,
    OWN_PLACE,
    RING_PLACE,
    ROWS,
    STEP,
    WORKER,
    Tables,
    load_workers,
)
from tilewright.primitives.gluon import barrier
from tilewright.primitives.pdl import pdl_launch_dependents, pdl_wait
from tilewright.primitives.warp_matrices import TILE, as_right


@gluon.jit
def kda_prepare(scratch: Scratch, tokens: Tokens, tables: Tables) -> None:
    """Turns chunks into the scan's operands, on a persistent grid of three CTAs for each multiprocessor.

    Each of a CTA's four warps takes 32 channels. Whatever a chunk needs from memory is requested during the
    chunk before.
    """
    inputs, norms, spans = allocate_inputs(tokens), allocate_norms([CHUNK]), make_spans()
    products, lower = allocate_products(), allocate_lower(scratch.form)
    index_box, place_box = allocate_mailbox(), allocate_mailbox()
    pdl_wait(True)
    pdl_launch_dependents(True)
    workers = load_workers(tables)
    if workers.entries == 0:
        return

    item = read_item(workers, first_work_index(workers))
    drawing, window = draw_after(item, workers), window_of(item)
    fetch_inputs(inputs, tokens, window)
    parameters, limits = load_parameters(tokens, window), gl.cast(0, gl.int64)
    following = read_item(workers, end_step(index_box, drawing))
    # LLVM would hoist the loop's addresses and then spill them, which costs up to a fifth of the time.
    while tl.condition(item.exists, disable_licm=True):
        worker, rows, own, place = word(item, WORKER), word(item, ROWS), word(item, OWN_PLACE), IN_OWN_PLACE
        if rows > 0:
            place = await_room(
                workers.sync_flags, worker, word(item, STEP), word(item, RING_PLACE) != own, limits
            )
            find_norms(norms, inputs, tokens, parameters.beta, rows, scratch.form.SOLVE_PARTS == 2)
            first = take_tile(inputs, 0, activate_tile(inputs.g, 0, tokens.gates, parameters, rows), spans)
            second = take_tile(
                inputs, TILE, activate_tile(inputs.g, TILE, tokens.gates, parameters, rows), spans
            )
            post(place_box, place)
            barrier()

            place = collect(place_box)
            fetch_inputs(inputs, tokens, window_of(following))
            targets = targets_at(scratch, gl.where(place == IN_RING, word(item, RING_PLACE), own), own)
            keys = decay_tiles(
                first, second, norms, products, targets, scratch.form, word(item, HALFWAY) != 0
            )
            sum_products(products, norms, lower, targets, scratch.form)
            drawing = draw_after(following, workers)
            parameters = load_parameters(tokens, window_of(following))
            overshot = solve_writes(lower, norms, as_right(keys), targets, scratch.form)
            gl.store(workers.sync_flags + OVERSHOT + word(item, WORKER), 1, overshot)
        else:
            fetch_inputs(inputs, tokens, window_of(following))
            drawing = draw_after(following, workers)
            parameters = load_parameters(tokens, window_of(following))
        limits = read_limits(workers.sync_flags, gl.where(following.exists, word(following, WORKER), 0))
        work_index = end_step(index_box, drawing)
        signal(workers.sync_flags + PREPARED + word(item, OWN_PLACE), place)
        item, following = following, read_item(workers, work_index)


@gluon.jit
def end_step(index_box: gl.shared_memory_descriptor, drawing: gl.tensor) -> gl.tensor:
    """Shares the new work index. Its barrier also ends this chunk's stores and the next one's loads."""
    post(index_box, drawing)
    async_copy.wait_group(0)
    barrier()
    return collect(index_box)
