"""The `hopper` backend's launches. Each workspace pass is scheduled, and then both schedules run in turn."""

from typing import NamedTuple

import torch

from tilewright.kda.common.arguments import KdaCall, Tokens, schedule
from tilewright.kda.common.segments import WorkspacePass
from tilewright.kda.common.states import States
from tilewright.kda.intra_chunk.plan import CHUNK, DIM, REGISTERS, one_anchor_serves
from tilewright.kda.intra_chunk.slices import Form
from tilewright.kda.prefill.hopper.compose import PARTS, kda_compose
from tilewright.kda.prefill.hopper.copies import kda_copy
from tilewright.kda.prefill.hopper.costs import HEAD_PREPARERS, PREPARERS
from tilewright.kda.prefill.hopper.maps import chunk_map, image_map, rows_map
from tilewright.kda.prefill.hopper.on_chip.kernel import kda_on_chip
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.per_head.kernel import kda_per_head
from tilewright.kda.prefill.hopper.per_head.prepare import kda_per_head_prepare
from tilewright.kda.prefill.hopper.plan import (
    FACTOR_BYTES,
    STAGE_BYTES,
    WIDE_BYTES,
    KdaHopperPlan,
    TableLayout,
    chunk_bytes,
    row_pitch,
)
from tilewright.kda.prefill.hopper.schedule import SIZE, kda_schedule
from tilewright.kda.prefill.hopper.streamed.prepare import kda_prepare
from tilewright.kda.prefill.hopper.streamed.scan import kda_scan
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch
from tilewright.kda.prefill.hopper.work_table import Tables
from tilewright.kda.problem import KdaProblem
from tilewright.primitives.gluon import tensor_map
from tilewright.primitives.strided import Strided, Strides
from tilewright.primitives.warp_matrices import WARPS
from tilewright.runtime.kernel import Kernel, Launch, TensorMap, constants
from tilewright.runtime.tensors import VECTOR_BYTES, Buffer

COPY = Kernel(kda_copy, num_warps=WARPS.value)
SCHEDULE = Kernel(kda_schedule, num_warps=8)
ON_CHIP = Kernel(kda_on_chip, num_warps=4, maxnreg=128, pdl=True)
PER_HEAD = Kernel(kda_per_head, num_warps=4, maxnreg=128, pdl=True)
PER_HEAD_PREPARE = Kernel(kda_per_head_prepare, num_warps=1, pdl=True)
PREPARE = Kernel(kda_prepare, num_warps=WARPS.value, maxnreg=REGISTERS, pdl=True)
SCAN = Kernel(kda_scan, num_warps=4, maxnreg=168, pdl=True)
COMPOSE = Kernel(kda_compose, num_warps=8, num_stages=3, pdl=True)


class InputCopy(NamedTuple):
    source: Strided
    target: Buffer
    heads: int
    by_index: int


class ScanTargets(NamedTuple):
    """What every scanning kernel writes, in the order of its parameters."""

    out: Buffer
    states: States
    handed: Buffer


def list_launches(problem: KdaProblem, plan: KdaHopperPlan) -> list[Launch]:
    """A kernel that the bounds rule out gets no programs. It is compiled, so that no later length must."""
    call, bounds = KdaCall.describe(problem), plan.bounds
    one_anchor = one_anchor_serves(problem)
    form = Form(
        **constants(SOLVE_PARTS=plan.solve_parts, ONE_ANCHOR=one_anchor, HALFWAY=plan.halfway, APART=0)
    )
    tokens, v, copies = _plan_copies(call, plan)
    out, handed = call.outputs.out, call.scratch(torch.float32, plan.states_offset)
    sequences, states = call.sequences(), call.states(call.carry(plan.workspace))
    on_chip, streamed = _tables(call, plan.on_chip), _tables(call, plan.streamed)
    scheduled = (
        bounds,
        on_chip,
        streamed,
        out,
        int(plan.copies_keys),
        tokens.group if problem.per_head else None,
    )
    maps, targets = _input_maps(problem, plan, tokens, v), ScanTargets(out, states, handed)
    launches = []
    for pass_, _, _ in schedule(problem, plan.workspace):
        width = pass_.end - pass_.first
        launches += [
            *(
                COPY(x.heads * width, x.source, x.target, x.heads, sequences, pass_, x.by_index)
                for x in copies
            ),
            SCHEDULE(
                (on_chip.words + streamed.words) // SIZE.value, sequences, states, pass_, *scheduled, PDL=True
            ),
        ]
        if problem.per_head:
            launches += _per_head(call, plan, form, tokens, targets, pass_, maps[:2])
        else:
            launches.append(
                ON_CHIP(
                    bounds.multiprocessors * bounds.on_chip, *maps, tokens, *targets, pass_, on_chip, form
                )
            )
            launches += _stream(call, plan, form, tokens, targets, pass_)
    return launches


def _per_head(
    call: KdaCall,
    plan: KdaHopperPlan,
    form: Form,
    tokens: Tokens,
    targets: ScanTargets,
    pass_: WorkspacePass,
    raw: list[TensorMap],
) -> list[Launch]:
    bounds, tables, operands = plan.bounds, _tables(call, plan.on_chip), call.scratch(torch.bfloat16)
    units = bounds.multiprocessors
    shape = (max(plan.keys_offset // (2 * CHUNK), 1), CHUNK)
    boxes = ((plan.solve_parts * FACTOR_BYTES // (2 * CHUNK), CHUNK), (CHUNK, CHUNK))
    maps = (*raw, *(tensor_map(operands, shape, (CHUNK, 1), box) for box in boxes), *_token_maps(call))
    prepared = (*raw, operands, tokens, call.sequences(), pass_, tables, form, int(plan.copies_keys))
    scanned = (*maps, tokens, *targets, pass_, tables, form)
    return [
        PER_HEAD_PREPARE(HEAD_PREPARERS * units * bounds.prepared, *prepared),
        PER_HEAD(units, *scanned, 0, int(bounds.prepared)),
        _compose(units * bounds.split.most, targets.handed, tables),
        *[PER_HEAD(units, *scanned, 1, 0)] * bounds.split.most,
    ]


def _stream(
    call: KdaCall, plan: KdaHopperPlan, form: Form, tokens: Tokens, targets: ScanTargets, pass_: WorkspacePass
) -> list[Launch]:
    """The streamed schedule's launches, with grids for the most workers that the device may choose."""
    pitch, loaded = chunk_bytes(plan.solve_parts, plan.halfway), chunk_bytes(plan.solve_parts, False)
    scratch = Scratch(call.scratch(torch.int8), form, **constants(CHUNK_BYTES=pitch, LOADED_BYTES=loaded))
    tables = _tables(call, plan.streamed)
    operands = image_map(call.scratch(torch.bfloat16), plan.keys_offset // pitch, pitch, loaded, STAGE_BYTES)
    maps = (operands, *_token_maps(call))
    scanned = (*maps, scratch, *targets, pass_, tables)
    units, parts = plan.bounds.multiprocessors * plan.bounds.streamed, plan.bounds.split_workers
    return [
        PREPARE(PREPARERS * units, scratch, tokens, tables),
        SCAN(max(units, 4 * parts), *scanned, 0),
        _compose(4 * parts, targets.handed, tables),
        *([SCAN(2 * parts, *scanned, 1)] if parts else []),
    ]


def _compose(multiprocessors: int, handed: Buffer, tables: Tables) -> Launch:
    """A program fills a multiprocessor's shared memory, so any more would run in waves."""
    chains = multiprocessors and max(multiprocessors // PARTS.value, 1)
    return COMPOSE(chains * PARTS.value, handed, tables, PDL=True)


def _plan_copies(call: KdaCall, plan: KdaHopperPlan) -> tuple[Tokens, Strided, list[InputCopy]]:
    """The inputs as the kernels find them, and the copies that put them there."""
    problem, tokens, v, copies = call.problem, call.tokens(), call.strided("v"), []
    if plan.copies_values:
        copies.append(InputCopy(v, call.outputs.out, problem.value_heads, by_index=0))
        v = _contiguous(call.outputs.out, problem.tokens, problem.value_heads)
    if plan.copies_keys:
        size = plan.workspace.width * problem.heads * WIDE_BYTES
        q, k = (call.scratch(problem.specs.k.dtype, plan.keys_offset + n * size) for n in range(2))
        copies += [
            InputCopy(tokens.q, q, problem.heads, by_index=1),
            InputCopy(tokens.k, k, problem.heads, by_index=1),
        ]
        tokens = tokens._replace(q=_contiguous(q, 0, problem.heads), k=_contiguous(k, 0, problem.heads))
    return tokens, v, copies


def _input_maps(problem: KdaProblem, plan: KdaHopperPlan, tokens: Tokens, v: Strided) -> list[TensorMap]:
    rows = plan.workspace.width * CHUNK if plan.copies_keys else problem.tokens
    shape = (problem.batch, rows, problem.heads)
    keys = [
        rows_map(x, shape) if problem.per_head else chunk_map(x, shape, DIM // WARPS.value)
        for x in (tokens.q, tokens.k)
    ]
    return [*keys, chunk_map(v, problem.out_shape[:3], WIDTH.value)]


def _contiguous(data: Buffer, tokens: int, heads: int) -> Strided:
    """A contiguous [B, T, H, DIM] tensor of 16 bits. With no tokens, every batch entry has the same rows."""
    head = 2 * DIM // VECTOR_BYTES
    return Strided(
        data, Strides(tokens * heads * head, heads * head, head, **constants(channel=1, vector=DIM // head))
    )


def _tables(call: KdaCall, layout: TableLayout) -> Tables:
    return Tables(
        heads=call.problem.value_heads,
        tokens=call.problem.tokens,
        capacity=layout.capacity,
        words=layout.words,
        work_table=call.scratch(torch.int32, layout.work_table),
        sync_flags=call.scratch(torch.int32, layout.sync_flags),
        marks=call.scratch(torch.int32, layout.marks),
    )


def _token_maps(call: KdaCall) -> tuple[TensorMap, TensorMap]:
    """The TMA views of v and of the output, both as [B * T, HV * V]."""
    problem, pitch = call.problem, row_pitch(call.problem.specs.v)
    shape, box = (problem.batch * problem.tokens, problem.value_heads * DIM), (CHUNK, WIDTH.value)
    out_map = tensor_map(call.outputs.out, shape, (shape[1], 1), box)
    return tensor_map(call.inputs.v, shape, (pitch, 1), box) if pitch else out_map, out_map
