"""`tilewright info --check`: every op's hard inputs, on the user's own device, against float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilewright.runtime.dispatch import Declined
from tilewright.runtime.trial import FAILED
from tilewright.selfcheck import conv, kda, layer, linear, moe
from tilewright.selfcheck.suite import Check

SUITES = (
    kda.SUITE,
    kda.PER_HEAD_SUITE,
    layer.SHORT_CONV_SUITE,
    layer.NORM_SUITE,
    linear.SUITE,
    moe.SUITE,
    conv.SUITE,
)


@dataclass(frozen=True)
class Outcome:
    check: Check
    backend: str
    error: float
    """NaN if it raised."""
    message: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.check.tolerance

    def __str__(self) -> str:
        detail = self.message or f"error {self.error:.1e}, at most {self.check.tolerance:.1e}"
        return f"{'ok' if self.passed else 'FAILED':8}{self.backend:11}{self.check.name}: {detail}"


def run_checks(device: torch.device, show: Callable[[Outcome], None]) -> list[Outcome]:
    """Runs each check on every backend that takes it.

    On a GPU that leaves out `torch`, unless no other takes it.
    """
    outcomes = []
    for check in (check for suite in SUITES for check in suite.checks):
        found: list[Outcome] = []
        for backend in [*check.backends, "torch"] if device.type == "cuda" else ["torch"]:
            if (backend != "torch" or not found) and (outcome := _run(check, backend, device)):
                found.append(outcome)
                show(outcome)
        outcomes += found
    return outcomes


def _run(check: Check, backend: str, device: torch.device) -> Outcome | None:
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            return Outcome(check, backend, check.measure(backend))
    except Declined as refusal:
        # A backend that failed its trial declines, but that is what a report is for.
        return Outcome(check, backend, math.nan, str(refusal)) if FAILED in str(refusal) else None
    except Exception as failure:
        last_line = str(failure).strip().rpartition("\n")[2]
        return Outcome(check, backend, math.nan, f"{type(failure).__name__}: {last_line}")
