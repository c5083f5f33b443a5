"""The KDA prefill benchmark: every implementation is checked on every workload, then timed on it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewright.bench import host_calls, peers, timing
from tilewright.bench.report import OURS, Measurement, Report, Row, collect
from tilewright.bench.workloads import Workload, errors, make_workload, shape_named
from tilewright.runtime.device import default_device

TOLERANCE = 5e-3
PEER_TOLERANCE = 0.1
"""A peer's tolerance is generous, so that it is left untimed only where it is plainly wrong."""
SERVED_CALLS = {
    OURS: host_calls.served,
    "plain": peers.tilewright,
    "channel_strided": host_calls.channel_strided,
}
"""Tilewright's columns under `served`. Peers still get the plain call, with no pool or snapshots."""


@torch.inference_mode()
def run_benchmark(
    shapes: list[str],
    gates: list[str],
    peer_names: list[str],
    backend: str,
    progress: Callable[[str], None],
    served: bool = False,
) -> Report:
    device = default_device()
    ours = {
        name: peers.Peer(functools.partial(bind, backend=backend), installed=lambda: True)
        for name, bind in (SERVED_CALLS if served else {OURS: peers.tilewright}).items()
    }
    entrants = ours | {name: peers.PEERS[name] for name in peer_names}
    bandwidth = timing.copy_bytes_per_us(device)
    # First: once the profiler has run, every launch is slower.
    host_us = _host_times(entrants, shapes[0], device) if device.type == "cuda" else {}

    def row(gate: str, shape: str) -> Row:
        workload = make_workload(*shape_named(shape), gate, device)
        want = (*workload.solve(), workload.solve_snapshots() if served else None)
        results = {
            name: check_and_time(name in ours, peer, workload, want) for name, peer in entrants.items()
        }
        case = {"shape": shape, "gate": gate, "floor_us": workload.floor_bytes() / bandwidth}
        return Row(table=f"{gate} gates", case=case, results=results, ours=len(ours))

    rows = (row(gate, shape) for gate in gates for shape in shapes)
    return collect(rows, progress, backend=backend, copy_tb_per_s=bandwidth / 1e6, host_us=host_us)


def check_and_time(is_ours: bool, peer: peers.Peer, workload: Workload, want: tuple[Any, ...]) -> Measurement:
    try:
        call = peer.bind(workload)
        error = errors(call(), want)
    except peers.UnsupportedWorkload:
        return Measurement(status="unsupported")
    except Exception as failure:
        if is_ours:
            raise
        return Measurement(status="failed", message=f"{type(failure).__name__}: {failure}")
    if max(error.values()) > (TOLERANCE if is_ours else PEER_TOLERANCE):
        return Measurement(status="wrong", errors=error)
    time = timing.kernel_sum_us(call) if peer.stalls else timing.elapsed_us(call, workload.q.device)
    return Measurement(us=time, errors=error)


def _host_times(entrants: dict[str, peers.Peer], shape: str, device: torch.device) -> dict[str, float]:
    """Host times on 64 tokens, with a gate that every peer takes. Its row reports a peer that fails."""
    heads, lengths = shape_named(shape)
    long, short = (make_workload(heads, tokens, "bounded_slow", device) for tokens in (lengths, [64]))
    times = {}
    for name, peer in entrants.items():
        with contextlib.suppress(Exception):
            peer.bind(long)()  # a peer that autotunes keeps the choice that it made on its first call
            times[name] = timing.host_us(peer.bind(short))
    return times
