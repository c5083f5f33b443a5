"""The vocoder benchmark: layers, activations and whole decoders, beside PyTorch. All have batch 1.

Every call is checked against float32. It is timed in a CUDA graph, unless its table says otherwise.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.bench import timing
from tilewright.bench.checks import require_close
from tilewright.bench.report import OURS, Measurement, Row
from tilewright.bench.vocoder.activations import ROTATION, SIZES, activation_rivals
from tilewright.bench.vocoder.layers import LAYERS, OURS_FIRST, layer_rivals
from tilewright.bench.vocoder.models import DECODERS, IN_BF16, IN_FLOAT32, SNAC, WINDOW_FRAMES, decoder_rivals

TOLERANCE, PEER_TOLERANCE, MODEL_TOLERANCE = 3e-3, 1e-2, 0.1


@torch.no_grad()
def measure(device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    for name, layer in LAYERS.items():
        yield _row("Layers", name, *layer_rivals(layer, device))
    for table, anti_aliased in (("Snake", False), ("Anti-aliased Snake", True)):
        for channels, samples in SIZES:
            rivals = activation_rivals(channels, samples, anti_aliased, device)
            yield _row(
                table,
                f"{channels} x {samples}",
                *rivals,
                time=functools.partial(_in_graphs, repeats=ROTATION),
            )
    installed = {name: importlib.util.find_spec(x.package) for name, x in DECODERS.items()}
    for table, names, dtype, time in (
        ("Decoders, 10 s in bf16", IN_BF16, torch.bfloat16, _in_graphs),
        ("Decoders, 10 s in float32, eager", IN_FLOAT32, torch.float32, _one_at_a_time),
    ):
        for name in filter(installed.get, names):
            rivals = decoder_rivals(DECODERS[name], DECODERS[name].frames, dtype, device)
            yield _row(table, name, *rivals, MODEL_TOLERANCE, time)
    for dtype in (torch.bfloat16, torch.float32) if installed[SNAC] else ():
        rivals = decoder_rivals(DECODERS[SNAC], WINDOW_FRAMES, dtype, device)
        yield _row("One window of SNAC", f"{dtype}, in a graph", *rivals, MODEL_TOLERANCE)
        yield _row("One window of SNAC", f"{dtype}, eager", *rivals, MODEL_TOLERANCE, timing.eager_us)


def _in_graphs(calls: list[Any], repeats: int = 1) -> list[float]:
    return timing.graph_us([[call] * repeats for call in calls], 11)


def _one_at_a_time(calls: list[Any]) -> list[float]:
    return timing.eager_us(calls, calls=1)


def _row(
    table: str,
    case: str,
    calls: dict[str, Any],
    want: Tensor,
    tolerance: float | None = None,
    time: Callable[[list[Any]], list[float]] = _in_graphs,
) -> Row:
    ours = calls.keys() & {OURS, OURS_FIRST}
    limits = {name: tolerance or (TOLERANCE if name in ours else PEER_TOLERANCE) for name in calls}
    errors = {name: require_close(call(), want, limits[name]) for name, call in calls.items()}
    times = zip(calls, time([*calls.values()]), strict=True)
    results = {name: Measurement(us=us, errors={"output": errors[name]}) for name, us in times}
    return Row(table=table, case={"case": case}, results=results, ours=len(ours))
