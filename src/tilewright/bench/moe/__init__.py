"""The mixture-of-experts benchmark: a whole layer in MXFP4, beside `triton_kernels` and humming.

Every call is checked, and then timed in a CUDA graph that holds several batches.
"""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.bench import timing
from tilewright.bench.checks import require_close
from tilewright.bench.moe.workloads import MODELS, Batch, Experts, make_batch, make_experts
from tilewright.bench.report import OURS, Measurement, Row, timed
from tilewright.moe.api import moe

TOKENS = (1, 16, 64, 256, 1024, 8192)
TOLERANCE, PEER_TOLERANCE = 5e-3, 2e-2
CHECKED_TOKENS = 8

Binder = Callable[[Batch], Callable[[], Tensor]]


def tilewright(experts: Experts) -> Binder:
    return lambda batch: partial(moe, **experts.arguments(batch))


@torch.inference_mode()
def measure(device: torch.device) -> Iterator[Row]:
    from tilewright.bench.moe.peers import PEERS  # which needs Triton

    torch.manual_seed(0)
    installed = {OURS: tilewright} | {name: x for name, x in PEERS.items() if importlib.util.find_spec(name)}
    for name, model in MODELS.items():
        experts = make_experts(model, device)
        entrants = {entrant: prepare(experts) for entrant, prepare in installed.items()}
        for routing in ("balanced", "skewed"):
            for tokens in TOKENS:
                batches = [
                    make_batch(model, tokens, routing == "skewed", device)
                    for _ in range(8 if tokens <= 64 else 4)
                ]
                yield Row(
                    table="Experts",
                    case={"model": name, "routing": routing, "tokens": tokens},
                    results=_compare(experts, entrants, batches),
                )
        for tokens in (16, 256):
            batch = make_batch(model, tokens, False, device)
            times = (timing.host_us(bind(batch)) for bind in entrants.values())
            yield Row(
                table="Host time", case={"model": name, "tokens": tokens}, results=timed(entrants, times)
            )


def _compare(experts: Experts, entrants: dict[str, Binder], batches: list[Batch]) -> dict[str, Measurement]:
    """It checks the tokens that have the most experts on this rank."""
    local = [(batch.ids < experts.model.experts).sum(1) for batch in batches]
    checked = max(range(len(batches)), key=lambda n: int(local[n].sum()))
    rows = local[checked].argsort(descending=True)[:CHECKED_TOKENS]
    want, calls = (
        experts.solve(batches[checked], rows),
        {name: [*map(bind, batches)] for name, bind in entrants.items()},
    )
    errors = {
        name: require_close(
            [call() for call in own][checked][rows], want, TOLERANCE if name == OURS else PEER_TOLERANCE
        )
        for name, own in calls.items()
    }
    times = timing.graph_us([*calls.values()], repeats=5)
    return {
        name: Measurement(us=us, errors={"output": errors[name]})
        for name, us in zip(calls, times, strict=True)
    }
