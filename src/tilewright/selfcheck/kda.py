"""Hard inputs for KDA and Gated DeltaNet. Each is run with both forms of the gate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.bench.workloads import make_gdn_workload, make_workload
from tilewright.kda.api import chunk_kda, fused_recurrent_kda
from tilewright.kda.dispatch import PER_HEAD_PREFILL, PREFILL, describe
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from tilewright.kda.problem import KdaInputs, KdaOptions, KdaProblem
from tilewright.kda.reference import recurrent_kda
from tilewright.selfcheck.suite import Suite, error, normal

Measure = Callable[[bool, str], float]
"""It is told whether the gate is one for each head, and the backend."""


def typical(dtype: torch.dtype = torch.bfloat16, per_head: bool = False) -> KdaProblem:
    case = _case(per_head, [1], dtype=dtype)
    return describe(map(case.get, KdaInputs._fields), KdaOptions(state_v_first=True))


SUITE = Suite(title="KDA backends, for bf16 with K = V = 128", dispatcher=PREFILL, typical=typical)
PER_HEAD_SUITE = Suite(
    title="Gated DeltaNet backends, for bf16 with K = V = 128",
    dispatcher=PER_HEAD_PREFILL,
    typical=functools.partial(typical, per_head=True),
)


def _check(name: str, tolerance: float, only: Sequence[str] = ()) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        SUITE.check(f"KDA, {name}", tolerance, only)(functools.partial(measure, False))
        PER_HEAD_SUITE.check(f"Gated DeltaNet, {name}", tolerance, only)(functools.partial(measure, True))
        return measure

    return register


def _case(
    per_head: bool, lengths: list[int], gate: str = "softplus", dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    """A gate for each head is never bounded. Its two value heads share q and k."""
    if not per_head:
        return make_workload(2, lengths, gate, torch.get_default_device(), dtype).arguments()
    case = make_gdn_workload(1, 2, lengths, torch.get_default_device()).arguments()
    return case | {name: case[name].to(dtype) for name in ("q", "k", "v", "g", "beta")}


def _run(case: dict[str, Any], backend: str, **options: Any) -> tuple[Tensor, ...]:
    prefill: Any = chunk_kda if case["g"].ndim == 4 else chunk_gated_delta_rule
    return prefill(**case, output_final_state=True, backend=backend, **options)


def _error(case: dict[str, Any], backend: str) -> float:
    return error(*zip(_run(case, backend), recurrent_kda(**case), strict=True))


def _ready(per_head: bool, g: float, beta: float, tokens: int, repeated: bool) -> dict[str, Any]:
    q, k, v = normal(3, 1, tokens, 2, 128)
    if repeated:
        q = k = k[:, :1].repeat(1, tokens, 1, 1)
    gates = {"g": torch.full(k.shape[: 4 - per_head], g), "beta": torch.full(k.shape[:3], beta)}
    return {"q": q, "k": k, "v": v, "use_qk_l2norm_in_kernel": True} | gates


@_check("a model's gates on ragged and empty sequences", 5e-3)
def _ragged(per_head: bool, backend: str) -> float:
    return _error(_case(per_head, [1, 0, 130, 63, 0]), backend)


@_check("slow gates in fp16", 5e-3)
def _slow(per_head: bool, backend: str) -> float:
    return _error(_case(per_head, [700], "bounded_slow", torch.float16), backend)


@_check("log decays of -6, -2661 and -inf", 5e-3)
def _steep(per_head: bool, backend: str) -> float:
    return max(_error(_ready(per_head, g, 0.7, 64, False), backend) for g in (-6.0, -2661.0, -torch.inf))


@_check("a small gate after a hard reset of -1e8", 5e-3)
def _reset(per_head: bool, backend: str) -> float:
    case = _ready(per_head, -0.05, 0.1, 96, False)
    case["g"][:, 3::32] = -1e8
    return _error(case, backend)


@_check("one key repeated, with beta 1", 5e-2)
def _repeated(per_head: bool, backend: str) -> float:
    return _error(_ready(per_head, 0.0, 1.0, 256, True), backend)


@_check("one key repeated, with beta 1.99", 2e-1)
def _overshooting(per_head: bool, backend: str) -> float:
    return _error(_ready(per_head, 0.0, 1.99, 1024, True), backend)


@_check("no bit depends on later tokens, other sequences or NaN in padding", 0)
def _isolated(per_head: bool, backend: str) -> float:
    case = _case(per_head, [100, 50, 30])
    case |= {"cu_seqlens": case["cu_seqlens"][:3], "initial_state": case["initial_state"][:2]}
    before = _run(case, backend)[0]
    for name in "qkvg":
        case[name][:, 70:100] *= -2
        case[name][:, 150:] = torch.nan
    after = _run(case, backend)[0]
    return error((after[:, :70], before[:, :70]), (after[:, 100:], before[:, 100:]))


@_check("a convolution's strides, a state pool and a snapshot", 5e-3)
def _served(per_head: bool, backend: str) -> float:
    case = _case(per_head, [100], "bounded_slow")
    case |= {name: case[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in "qkv"}
    out, state = recurrent_kda(**case)
    start: dict[str, Any] = case | {"cu_seqlens": torch.tensor([0, 48])}
    middle = recurrent_kda(**start)[1]
    pool, snapshot = case["initial_state"].repeat(3, 1, 1, 1), torch.zeros_like(case["initial_state"])
    serving = {"state_indices": torch.tensor([2]), "snapshot_offsets": torch.tensor([48])}
    got = _run(case | {"initial_state": pool}, backend, **serving, snapshot_states=snapshot)[0]
    return error((got, out), (pool[2:], state), (pool[:1], case["initial_state"]), (snapshot, middle))


@_check("decode", 5e-3, ["triton"])
def _decode(per_head: bool, backend: str) -> float:
    case = _case(per_head, [1, 3, 1])
    decode: Any = fused_recurrent_gated_delta_rule if per_head else fused_recurrent_kda
    got = decode(**case, output_final_state=True, backend=backend)
    return error(*zip(got, recurrent_kda(**case), strict=True))


@_check("gradients under a model's gates", 1.5e-2, ["hopper", "triton"])
def _gradients(per_head: bool, backend: str) -> float:
    case = _case(per_head, [70, 30])
    leaves = [case[name].requires_grad_() for name in ("q", "k", "v", "g", "beta", "initial_state")]
    upstream = normal(*case["v"].shape)
    outputs = _run(case, backend)[0], recurrent_kda(**case)[0]
    got, want = (torch.autograd.grad(out, leaves, upstream.to(out.dtype)) for out in outputs)
    return error(*zip(got, want, strict=True))
