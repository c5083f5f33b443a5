"""The launches of the `blackwell` and `ampere` backends: two for each workspace pass."""

from functools import partial
from typing import Any

from tilewright.kda.intra_chunk.plan import CHUNK, DIM, REGISTERS, one_anchor_serves
from tilewright.kda.intra_chunk.slices import Form
from tilewright.kda.prefill.ampere_blackwell.plan import STEP_BYTES, AmpereBlackwellPlan
from tilewright.kda.prefill.ampere_blackwell.prepare import kda_ampere_blackwell_prepare
from tilewright.kda.prefill.portable.launch import prepare_and_scan
from tilewright.kda.prefill.portable.operands import PrefillTiles
from tilewright.kda.prefill.portable.scan import kda_portable_scan
from tilewright.kda.problem import KdaProblem
from tilewright.primitives.warp_matrices import WARPS
from tilewright.runtime.kernel import Kernel, Launch, constants


def list_launches(problem: KdaProblem, plan: AmpereBlackwellPlan) -> list[Launch]:
    sizes = constants(K=DIM, V=DIM, PADDED_V=DIM, KEY_TILE=DIM, KEY_SLICE=DIM, VALUE_TILE=plan.value_tile)
    tiles = PrefillTiles(**sizes, **constants(PRECISION="ieee", SPLIT_SOLVE=plan.solve_parts == 2))
    form = Form(
        **constants(
            SOLVE_PARTS=plan.solve_parts,
            ONE_ANCHOR=one_anchor_serves(problem),
            HALFWAY=False,
            APART=STEP_BYTES // 2,
        )
    )
    options: dict[str, Any] = {"arch": plan.instruction_set} if plan.instruction_set else {}
    prepare = Kernel(kda_ampere_blackwell_prepare, num_warps=WARPS.value, maxnreg=REGISTERS, **options)
    scan = Kernel(kda_portable_scan, num_warps=plan.value_tile // 16, maxnreg=255, **options)
    return prepare_and_scan(
        problem, plan, prepare, form, partial(scan, BLOCK=CHUNK, STAGES=plan.stages), tiles
    )
