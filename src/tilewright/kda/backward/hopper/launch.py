"""The `hopper` backward pass's launches, four for each pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tilewright.kda.backward.arguments import SCRATCH, BackwardCall, Heads
from tilewright.kda.backward.buffers import with_copies
from tilewright.kda.backward.hopper.keys import kda_hopper_backward_keys
from tilewright.kda.backward.hopper.plan import BLOCK, FACTOR_BYTES, STATE_ROWS, HopperBackwardPlan
from tilewright.kda.backward.hopper.prepare import (
    kda_hopper_backward_per_head_prepare,
    kda_hopper_backward_prepare,
)
from tilewright.kda.backward.hopper.scan import ScanForm, ScanSizes, kda_hopper_backward_scan
from tilewright.kda.backward.hopper.shared_keys import kda_hopper_backward_shared_keys
from tilewright.kda.backward.problem import BackwardProblem
from tilewright.kda.intra_chunk.plan import CHUNK, DIM, REGISTERS, one_anchor_serves
from tilewright.kda.intra_chunk.slices import SLICE, Form
from tilewright.kda.prefill.hopper.maps import chunk_map, image_map, rows_map
from tilewright.kda.prefill.hopper.operands import WIDTH
from tilewright.kda.prefill.hopper.plan import STAGE_BYTES, WIDE_BYTES
from tilewright.kda.prefill.hopper.streamed.scratch import Scratch
from tilewright.primitives.gluon import tensor_map
from tilewright.runtime.kernel import Kernel, Launch, TensorMap, constants
from tilewright.runtime.tensors import Buffer

PREPARE = Kernel(kda_hopper_backward_prepare, num_warps=4, maxnreg=REGISTERS)
PER_HEAD_PREPARE = Kernel(kda_hopper_backward_per_head_prepare, num_warps=1, maxnreg=REGISTERS)
SCAN, SCAN_BESIDE = (Kernel(kda_hopper_backward_scan, pdl, num_warps=4, maxnreg=168) for pdl in (False, True))
KEYS = Kernel(kda_hopper_backward_keys, num_warps=8, maxnreg=168, pdl=True)
SHARED_KEYS = Kernel(kda_hopper_backward_shared_keys, num_warps=8, maxnreg=168, pdl=True)


class ScratchParts(NamedTuple):
    """The byte offsets of the parts that follow the states, and the records that each has room for."""

    operands: int
    factors: int
    records: int

    def states_map(self, rows: int, columns: int) -> TensorMap:
        return tensor_map(_scratch(0), (self.records * STATE_ROWS, DIM), (DIM, 1), (rows, columns))


def list_launches(backward: BackwardProblem, plan: HopperBackwardPlan) -> list[Launch]:
    call = BackwardCall.describe(with_copies(backward, plan.copies), plan.workspace)
    records, launches = plan.workspace.records, []
    operands = records * STATE_ROWS * DIM * 2
    parts = ScratchParts(
        operands=operands, factors=operands + records * 2 * plan.chunk_bytes, records=records
    )
    for heads in call.passes:
        launches.append(_prepare(call, plan, parts, heads))
        if call.targets is None:
            launches.append(_scan(SCAN, call, plan, parts, heads, reverse=True))
        else:
            launches += [
                _scan(SCAN, call, plan, parts, heads, reverse=False),
                _scan(SCAN_BESIDE, call, plan, parts, heads, reverse=True),
                _keys(call, plan, parts, heads),
            ]
    return launches


def _scratch(offset: int, dtype: torch.dtype = torch.bfloat16) -> Buffer:
    return Buffer(SCRATCH, dtype, offset=offset)


def _reader_maps(call: BackwardCall, make: Callable[..., TensorMap], size: int) -> list[TensorMap]:
    """The views of q and k that `chunk_map` or `rows_map` makes."""
    return [make(call.forward.strided(name), call.forward.problem.specs.q.shape[:3], size) for name in "qk"]


def _prepare(call: BackwardCall, plan: HopperBackwardPlan, parts: ScratchParts, heads: Heads) -> Launch:
    problem, chunks = call.forward.problem, 2 * plan.workspace.chunks * heads.size
    one_anchor = one_anchor_serves(problem)
    form = Form(**constants(SOLVE_PARTS=plan.solve_parts, ONE_ANCHOR=one_anchor, HALFWAY=False, APART=0))
    sizes = constants(CHUNK_BYTES=plan.chunk_bytes, LOADED_BYTES=plan.chunk_bytes)
    scratch = Scratch(_scratch(parts.operands, torch.int8), form, **sizes)
    args = (
        scratch,
        _scratch(parts.factors, torch.float32),
        call.forward.tokens(),
        call.forward.sequences(),
        heads,
    )
    if problem.per_head:
        return PER_HEAD_PREPARE(chunks, *_reader_maps(call, rows_map, CHUNK), *args)
    return PREPARE(chunks, *args)


def _scan(
    kernel: Kernel,
    call: BackwardCall,
    plan: HopperBackwardPlan,
    parts: ScratchParts,
    heads: Heads,
    reverse: bool,
) -> Launch:
    problem, own = call.forward.problem, call.reverse if reverse else call.forward
    skipped = 0 if reverse or problem.per_head else WIDE_BYTES
    operand_map = image_map(
        _scratch(parts.operands + skipped),
        images=2 * parts.records,
        pitch_bytes=plan.chunk_bytes,
        loaded_bytes=plan.chunk_bytes - skipped,
        box_bytes=WIDE_BYTES if problem.per_head else STAGE_BYTES,
    )
    out, out_map = _scratch(0), parts.states_map(CHUNK, WIDTH.value)
    if reverse and call.targets is not None:
        out, shape = call.targets.v.data, (problem.batch * problem.tokens, problem.value_heads * DIM)
        out_map = tensor_map(out, shape, (shape[1], 1), (CHUNK, WIDTH.value))
    return kernel(
        problem.sequences * heads.size * 2 // plan.halves,
        operand_map,
        *_reader_maps(call, chunk_map, SLICE.value),
        rows_map(own.strided("v"), problem.out_shape[:3]),
        out_map,
        parts.states_map(WIDTH.value, DIM),
        out,
        own.states(None),
        own.sequences(),
        heads,
        ScanSizes(
            value_heads=problem.value_heads,
            group=problem.value_heads // problem.heads,
            halves=plan.halves,
            stores=int(call.targets is not None),
        ),
        ScanForm(**constants(REVERSE=int(reverse), PER_HEAD=problem.per_head, SOLVE_PARTS=plan.solve_parts)),
    )


def _keys(call: BackwardCall, plan: HopperBackwardPlan, parts: ScratchParts, heads: Heads) -> Launch:
    assert call.targets is not None
    problem, records = call.forward.problem, plan.workspace.chunks * heads.size
    shape = problem.out_shape[:3]
    maps = [
        parts.states_map(DIM, DIM),
        parts.states_map(BLOCK, DIM),
        rows_map(call.reverse.strided("v"), shape, BLOCK),
        rows_map(call.targets.v, shape, BLOCK),
        image_map(_scratch(parts.factors), parts.records, *[FACTOR_BYTES] * 3),
        *_reader_maps(call, rows_map, BLOCK),
    ]
    programs = min(records // plan.workspace.heads_per_program, plan.multiprocessors)
    args = (call.forward.tokens(), call.forward.sequences(), heads, records, call.targets)
    if problem.per_head:
        return SHARED_KEYS(programs, *maps, *args, PARTS=plan.solve_parts)
    return KEYS(
        programs, *maps, rows_map(call.forward.strided("g"), shape, BLOCK), *args, PARTS=plan.solve_parts
    )
