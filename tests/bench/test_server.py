"""The server benchmark's own parts, against a mock server. `hosts/test_live.py` starts real ones."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tilewright.bench import server
from tilewright.bench.server import models
from tilewright.bench.server.process import HOSTS, Host, ServerError, start
from tilewright.bench.server.trace import find_cores

CPU = torch.device("cpu")
MOCK = Host(name="mock", command=f"{Path(__file__).with_name('mock_server.py')} --traces {{traces}}")
FLAT = SimpleNamespace(
    save=lambda folder: None, log_probabilities=lambda tokens: torch.zeros(len(tokens), 10)
)


@pytest.mark.parametrize(("option", "ours"), [("", ("ok", 40)), ("--wrong force", ("wrong", None))])
def test_each_server_is_checked_and_only_a_right_one_is_timed(monkeypatch, option, ours):
    monkeypatch.setitem(HOSTS, "mock", MOCK._replace(with_plugin=option))
    monkeypatch.setitem(models.MODELS, "flat", lambda device: FLAT)
    *firsts, row = server.measure(CPU, "mock", ["flat"])
    assert [all(x.us > 0 for x in first.results.values()) for first in firsts] == [True, True]
    assert [(x.status, x.us) for x in row.results.values()] == [ours, ("ok", 100)]
    assert row.results["stock"].errors == pytest.approx({"alone": 0.01, "mixed": 0.01, "cached": 0.01})


def test_a_server_that_stops_is_reported_with_its_log(tmp_path):
    reported = pytest.raises(ServerError, match=r"(?s)did not start.*no such kernel")
    with start(MOCK, tmp_path, "0", ["--fail", "no such kernel"]) as started, reported:
        started.wait_until_up()


def test_a_refusal_is_reported_and_leaving_the_context_stops_the_server(tmp_path):
    with start(MOCK, tmp_path, "0") as started:
        started.wait_until_up()
        with pytest.raises(ServerError, match="/metrics got status 404"):
            started.request("/metrics")
    assert started.process.poll() is not None
    assert not started.folder.exists()


def test_a_trace_in_which_a_layer_is_missing_is_refused():
    events = [
        {"cat": "kernel", "name": x, "ts": n, "dur": 1} for n, x in enumerate(["conv", "nvjet", "conv"])
    ]
    with pytest.raises(LookupError, match="has 1 runs from a convolution to a projection, not 2"):
        find_cores(events, 2)


@pytest.mark.parametrize("name", ["kimi-linear", "kimi-k3"])
def test_a_reference_is_causal_and_remembers_through_its_states(name):
    """Without its full attention, only a state reaches further back than the three convolutions' 9 tokens."""
    model = models.MODELS[name](CPU, size=models.Geometry(hidden=32, heads=2, dim=16))
    model.weights["model.layers.3.self_attn.o_proj.weight"].zero_()
    tokens = list(range(40))
    whole = model.log_probabilities(tokens)
    torch.testing.assert_close(model.log_probabilities(tokens[:25]), whole[:25], atol=1e-4, rtol=0)
    assert (model.log_probabilities(tokens[20:])[12:] - whole[32:]).abs().mean() > 0.05
