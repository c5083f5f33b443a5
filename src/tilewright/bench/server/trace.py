"""Finds the cores of a model's linear-attention layers in a profiler's trace."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_CONVOLUTION = re.compile(r"conv(?!ert)", re.IGNORECASE)
_PROJECTION = re.compile(r"nvjet|xmma_gemm|tensorop_\w*gemm")
"""cuBLAS's kernels. A bare "gemm" would also match the CUTLASS templates inside a delta rule."""


class Activity(NamedTuple):
    """A kernel or a copy on the GPU, with its times in us."""

    start: float
    end: float
    name: str


def find_cores(events: Iterable[dict[str, Any]], layers: int) -> list[list[Activity]]:
    """For each layer, all that ran from its convolution up to the projection that follows the norm."""
    on_gpu = (x for x in events if x.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    cores: list[list[Activity]] = []
    current: list[Activity] = []
    for activity in sorted(Activity(x["ts"], x["ts"] + x["dur"], x["name"]) for x in on_gpu):
        if _PROJECTION.search(activity.name):
            cores, current = cores + [current] * bool(current), []
        elif current or _CONVOLUTION.search(activity.name):
            current.append(activity)
    if len(cores) != layers:
        raise LookupError(f"the trace has {len(cores)} runs from a convolution to a projection, not {layers}")
    return cores


def busy_us(activities: Iterable[Activity]) -> float:
    """The time in which any of them ran. Tilewright's kernels overlap, so a sum would count some twice."""
    busy, reached = 0.0, -math.inf
    for start, end, _ in sorted(activities):
        busy, reached = busy + max(end - max(start, reached), 0), max(reached, end)
    return busy
