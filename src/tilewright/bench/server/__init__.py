"""The server benchmark: live servers on loopback, with and without the plugin, on small random models.

Each server's answers are compared with a float32 reference before its prefill is traced.
"""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tilewright.bench.report import OURS, Measurement, Row
from tilewright.bench.server import traffic
from tilewright.bench.server.models import LINEAR_LAYERS, MODELS, RandomModel
from tilewright.bench.server.process import HOSTS, Server, start
from tilewright.bench.server.trace import busy_us, find_cores

TOKENS = 8192
ERROR_MARGIN = 1.1
"""A plugin's log-probabilities may be this many times as far from the reference as the stock server's."""
STOCK = "stock"
SWITCHES = {OURS: "force", STOCK: "0"}
"""The plugin is forced, so that it can be timed on a GPU where it has not been yet."""


def measure(
    device: torch.device, host: str, models: Sequence[str], stock_args: Sequence[str] = ()
) -> Iterator[Row]:
    for name in models:
        model = MODELS[name](device)
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            model.save(Path(folder))
            servers = {
                title: stack.enter_context(
                    start(HOSTS[host], Path(folder), x, stock_args if title == STOCK else ())
                )
                for title, x in SWITCHES.items()
            }
            for server in servers.values():  # they start side by side, and are then timed on an idle GPU
                server.wait_until_up()
            yield from _compare(servers, model, f"{name} in {host}")


def _compare(servers: dict[str, Server], model: RandomModel, table: str) -> Iterator[Row]:
    def row(case: str, results: dict[str, Measurement]) -> Row:
        return Row(table=table, case={"case": case}, results=results)

    firsts = {title: traffic.first_requests(server) for title, server in servers.items()}
    for n, case in enumerate(("first request", "first checkpoint")):
        yield row(
            f"{case}, by the wall clock", {title: Measurement(us=1e6 * x[n]) for title, x in firsts.items()}
        )

    errors = {
        title: {name: traffic.mean_error(model, ask(server)) for name, ask in traffic.PATTERNS.items()}
        for title, server in servers.items()
    }
    results = {}
    for title, server in servers.items():
        if not all(x <= ERROR_MARGIN * errors[STOCK][name] for name, x in errors[title].items()):
            results[title] = Measurement(status="wrong", errors=errors[title])
            continue
        cores = find_cores(server.trace(traffic.prompt(TOKENS, "traced")), LINEAR_LAYERS)
        figures = {"launches": len(cores[0])}
        results[title] = Measurement(
            us=statistics.median(map(busy_us, cores)), errors=errors[title], figures=figures
        )
    yield row(f"GPU busy from the convolution to the norm, {TOKENS} tokens", results)
