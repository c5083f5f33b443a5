"""The serving benchmark: what a host pays for KDA, beside FLA where that is installed.

Every call is checked before it is timed.
"""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.bench import peers, timing
from tilewright.bench.checks import WrongResult
from tilewright.bench.kda import TOLERANCE
from tilewright.bench.report import OURS, Row, timed
from tilewright.bench.workloads import Workload, errors, make_gdn_workload, make_workload
from tilewright.kda.reference import recurrent_kda

HEADS = 32


@torch.inference_mode()
def measure(device: torch.device) -> Iterator[Row]:
    suite = ServingCases(device, with_fla=peers.PEERS["fla"].installed())
    # Host times first: once the profiler has run, every launch is slower.
    for part in (suite.host_times, suite.decode, suite.short_sequences):
        yield from part()


@dataclass(frozen=True)
class ServingCases:
    device: torch.device
    with_fla: bool
    per_head: bool = False
    """Whether `decode` times Gated DeltaNet."""

    def host_times(self) -> Iterator[Row]:
        for call in self._prefills(self._workload([8192])):
            call()  # FLA keeps the autotuning choices that it made on its first call
        workload = self._workload([64])
        want = workload.solve()
        times = [timing.host_us(_checked(call, want)) for call in self._prefills(workload)]
        yield self._row("host time, prefill", times)
        fresh = [peers.tilewright(self._workload([tokens])) for tokens in range(65, 165)]
        yield self._row("host time, first prefill of a shape", [timing.wall_us(lambda: fresh.pop()(), 100)])
        request = self._requests(1, state_v_first=True)
        want = recurrent_kda(**request)
        times = [timing.host_us(_checked(call, want)) for call in self._decodes(request)]
        yield self._row("host time, decode", times)

    def decode(self) -> Iterator[Row]:
        for layout, state_v_first in (("[V, K]", True), ("[K, V]", False)):
            for batch in (1, 32, 256):
                request = self._requests(batch, state_v_first)
                want, state = recurrent_kda(**request), request["initial_state"]
                # As in a model with many layers, a state has left L2 before its next turn.
                copies = max(timing.EVICTION_BYTES // state.nbytes, 4)
                layers = [self._decodes(request | {"initial_state": state.clone()}) for _ in range(copies)]
                steps = [[_checked(call, want) for call in rival] for rival in zip(*layers, strict=True)]
                yield self._row(f"decode, batch {batch}, states {layout}", timing.graph_us(steps))

    def short_sequences(self) -> Iterator[Row]:
        workload = self._workload([1 + n % 64 for n in range(256)])
        want = workload.solve()
        calls = [_checked(call, want) for call in self._prefills(workload)]
        times = [timing.device_us(calls[0]), *map(timing.kernel_sum_us, calls[1:])]
        yield self._row("256 sequences of 1 to 64 tokens", times)

    def _workload(self, lengths: list[int]) -> Workload:
        if self.per_head:
            return make_gdn_workload(HEADS // 2, HEADS, lengths, self.device)
        return make_workload(HEADS, lengths, "softplus", self.device)

    def _requests(self, batch: int, state_v_first: bool) -> dict[str, Any]:
        """The arguments of a decode step: one token for each of `batch` sequences."""
        request = self._workload([1] * batch).arguments()
        request |= {name: request[name][0, :, None] for name in ("q", "k", "v", "g", "beta")}
        return request | {"cu_seqlens": None, "state_v_first": state_v_first}

    def _prefills(self, workload: Workload) -> list[peers.Call]:
        return [peers.tilewright(workload), *([peers.fla(workload)] if self.with_fla else [])]

    def _decodes(self, request: dict[str, Any]) -> list[peers.Call]:
        name = "gated_delta_rule" if self.per_head else "kda"
        modules = map(importlib.import_module, ["tilewright", *[f"fla.ops.{name}"] * self.with_fla])
        functions = [getattr(module, f"fused_recurrent_{name}") for module in modules]
        return [functools.partial(function, **request, output_final_state=True) for function in functions]

    def _row(self, case: str, times: list[float]) -> Row:
        table = f"{'Gated DeltaNet' if self.per_head else 'KDA'} in a server"
        return Row(table=table, case={"case": case}, results=timed([OURS, "fla"], times))


def _checked(call: peers.Call, want: tuple[torch.Tensor, ...]) -> peers.Call:
    if (error := max(errors(call(), want).values())) > 2 * TOLERANCE:  # FLA's calls come here too
        raise WrongResult(f"a call errs by {error:.1e}")
    return call
