"""The training benchmark: the forward and backward passes together, beside FLA's and cuDNN's.

Every gradient is checked against float64 autograd before anything is timed.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench import peers, timing
from tilewright.bench.report import OURS, Measurement, Report, Row, collect
from tilewright.bench.workloads import GDN_SHAPES, Workload, make_gdn_workload, make_workload, shape_named
from tilewright.kda.backward.problem import DIFFERENTIABLE, Gradients
from tilewright.kda.reference import log_decay
from tilewright.runtime.accuracy import relative_error
from tilewright.runtime.device import default_device

DEFAULT_SHAPES = ["h32_1x2048", "h32_1x8192", "h32_8x1024", "h96_1x8192"]
PER_HEAD = "per_head"
"""The name of Gated DeltaNet's gate, which only this benchmark takes beside KDA's."""
TOLERANCE = 1.5e-2

Step = Callable[[], Gradients]
Binder = Callable[[Workload, list[Tensor]], Step]
"""Takes the gradients of the output and of the final states too."""


def run_benchmark(
    shapes: list[str], gates: list[str], peer_names: list[str], backend: str, progress: Callable[[str], None]
) -> Report:
    rows = (_row(gate, shape, peer_names, backend) for gate in gates for shape in shapes)
    return collect(rows, progress, backend=backend)


def _row(gate: str, shape: str, peer_names: list[str], backend: str) -> Row:
    workload = _workload(gate, shape)
    generator = torch.Generator(default_device()).manual_seed(1)
    seeds = [torch.empty_like(x).normal_(generator=generator) for x in (workload.v, workload.initial_state)]
    exact = replace(workload, **{name: getattr(workload, name).double() for name in DIFFERENTIABLE})
    want = bind_step(functools.partial(peers.tilewright, backend="torch"), exact, seeds)()
    ours = bind_step(functools.partial(peers.tilewright, backend=backend), workload, seeds)
    results = {OURS: _measure(ours, want, TOLERANCE, stalls=False)}
    for name in peer_names:  # each is timed whatever its errors
        try:
            results[name] = _measure(PEERS[name](workload, seeds), want, math.inf, peers.PEERS[name].stalls)
        except peers.UnsupportedWorkload:
            results[name] = Measurement(status="unsupported")
        except Exception as failure:
            results[name] = Measurement(status="failed", message=f"{type(failure).__name__}: {failure}")
    return Row(table=f"{gate} gates", case={"shape": shape, "gate": gate}, results=results)


def _workload(gate: str, shape: str) -> Workload:
    """A shape that the Gated DeltaNet benchmark lists has its heads of q and k."""
    heads, lengths = shape_named(shape)
    if gate == PER_HEAD:
        return make_gdn_workload(*GDN_SHAPES.get(shape, (heads, heads, lengths)), default_device())
    return make_workload(heads, lengths, gate, default_device())


def bind_step(bind: Callable[[Workload], peers.Call], workload: Workload, cotangents: list[Tensor]) -> Step:
    leaves = {name: getattr(workload, name).detach().requires_grad_() for name in DIFFERENTIABLE}
    forward = bind(replace(workload, **leaves))
    return lambda: dict(
        zip(leaves, torch.autograd.grad(forward(), [*leaves.values()], cotangents), strict=True)
    )


def _fla(w: Workload, cotangents: list[Tensor]) -> Step:
    return bind_step(peers.fla_gdn if w.per_head else peers.fla, w, cotangents)


def _cudnn(w: Workload, cotangents: list[Tensor]) -> Step:
    """Its backward pass fuses no norm or activation and groups no heads, so all that is done beforehand.

    It computes every gradient, but only those of v and of the initial state are comparable with ours.
    """
    if not w.per_head and w.lower_bound is None:
        raise peers.UnsupportedWorkload("takes bounded gates only")
    from cudnn.linear_attention import gated_delta_net, kimi_delta_attention

    attend, group = gated_delta_net if w.per_head else kimi_delta_attention, w.v.shape[2] // w.q.shape[2]
    q, k = (F.normalize(x.float(), dim=-1).to(x.dtype).repeat_interleave(group, 2) for x in (w.q, w.k))
    ready = q, k, w.v, log_decay(w.g.float(), w.A_log, w.dt_bias, w.lower_bound), w.beta.float().sigmoid()
    *tokens, state = leaves = [x.detach().requires_grad_() for x in (*(x[0] for x in ready), w.initial_state)]
    cu_seqlens, seeds = w.cu_seqlens.int(), (cotangents[0][0], cotangents[1])

    def step() -> Gradients:
        results = attend(*tokens, cu_seqlens, initial_state=state, output_final_state=True)
        found = torch.autograd.grad(results, leaves, seeds)
        return {"v": found[2][None], "initial_state": found[-1]}

    return step


PEERS: dict[str, Binder] = {"fla": _fla, "cudnn": _cudnn}


def _measure(step: Step, want: Gradients, tolerance: float, stalls: bool) -> Measurement:
    """A step that `stalls` is timed by the sum of its kernels, which leaves its host's time out."""
    errors = {name: relative_error(got, want[name]) for name, got in step().items()}
    device = want["v"].device
    if max(errors.values()) > tolerance:
        return Measurement(status="wrong", errors=errors)
    us = timing.kernel_sum_us(step) if stalls else timing.elapsed_us(step, device)
    figures = {"peak_mib": timing.peak_mib(step)} if device.type == "cuda" else {}
    return Measurement(us=us, errors=errors, figures=figures)
