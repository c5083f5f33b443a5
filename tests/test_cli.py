"""The `tilewright` command."""

import dataclasses
import json
import re
import subprocess
import sys
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import tilewright
from tests.conftest import HAS_GPU
from tests.support.backends import KERNELS
from tests.support.cases import DEVICE
from tilewright import selfcheck
from tilewright.bench import host_calls, kda, peers, workloads
from tilewright.cli import main


@pytest.fixture
def short_shapes(monkeypatch):
    monkeypatch.setitem(workloads.SHAPES, "h32_1x2048", (2, [70, 30]))


def test_demo_prints_the_backend_the_error_and_the_time(capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert f"backend  {KERNELS['kda'][0] if HAS_GPU else 'torch'}\n" in printed
    assert float(re.search(r"error    output (\S+),", printed)[1]) <= (5e-3 if HAS_GPU else 1e-4)
    assert float(re.search(r"time     (\S+) ms", printed)[1]) > 0
    assert printed.splitlines()[-1].startswith("PASSED")


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tilewright {tilewright.__version__}\n"


def test_a_reader_that_leaves_early_causes_no_traceback():
    command = [sys.executable, "-m", "tilewright", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize("shape", ["h96_1x100000000", "h1_10000000000000x1"])
def test_a_shape_too_large_for_memory_gets_one_line_and_leaves_no_files(shape, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "kda", "--peers", "--shapes", shape, "--output", str(tmp_path / "results")])
    assert re.fullmatch(rf"tilewright: {shape} needs at least \d+ GiB of memory.*\n", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_running_out_of_gpu_memory_gets_one_line(capsys, monkeypatch):
    monkeypatch.setattr("tilewright.cli.make_workload", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(SystemExit, match="2"):
        main(["demo"])
    assert re.fullmatch(r"tilewright: the GPU ran out of memory.*\n", capsys.readouterr().err)


def test_info_says_why_a_backend_is_unavailable(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert len(re.findall(r"hopper +(chosen|unavailable: needs a Hopper GPU)", printed)) == 5
    assert printed.count("chosen") == 7


def test_every_backend_passes_the_check(capsys):
    status, printed = main(["info", "--check"]), capsys.readouterr().out
    assert status == 0, printed
    assert set(re.findall(r"ok +(\w+) +KDA", printed)) == set(KERNELS["kda"] if HAS_GPU else ["torch"])
    assert all(f" {op}" in printed for op in ("linear,", "conv1d,", "snake,"))


def test_the_check_reports_a_wrong_result_and_a_crash(capsys, monkeypatch):
    suite = dataclasses.replace(selfcheck.linear.SUITE, checks=[])
    suite.check("wrong", 1e-3, ["triton"])(lambda backend: 0.5)
    suite.check("crashing", 1e-3, ["triton"])(lambda backend: 1 / 0)
    monkeypatch.setattr(selfcheck, "SUITES", [suite])
    assert main(["info", "--check"]) == 1
    printed = capsys.readouterr().out
    assert re.search(r"FAILED .* wrong: error 5.0e-01.*\n.*FAILED .* crashing: ZeroDivisionError", printed)
    assert "0 of 2 passed" in printed


def test_bench_writes_a_table_json_and_a_chart_and_overwrites_nothing(tmp_path, capsys, short_shapes):
    command = ["bench", "kda", "--shapes", "h32_1x2048", "--peers", "--output", str(tmp_path)]
    assert main(command) == 0
    assert capsys.readouterr().out.count("| h32_1x2048") == 3
    written = (tmp_path / "kda.json").read_text()
    assert [row["results"]["tilewright"]["status"] for row in json.loads(written)["rows"]] == ["ok"] * 3
    assert ElementTree.parse(tmp_path / "kda.svg").getroot().tag.endswith("svg")

    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "exists already" in capsys.readouterr().err
    assert (tmp_path / "kda.json").read_text() == written


def test_bench_takes_any_shape_and_names_a_malformed_one(tmp_path, capsys):
    command = ["bench", "kda", "--gates", "softplus", "--peers", "--output", str(tmp_path), "--shapes"]
    assert main([*command, "h1_2x20"]) == 0
    assert "h1_2x20" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main([*command, "h0_1x8"])
    assert "h<heads>_<sequences>x<tokens>, got 'h0_1x8'" in capsys.readouterr().err


def test_a_mix_lists_its_sequences_in_order():
    assert workloads.shape_named("h12_64x1+1x8000") == workloads.SERVED_SHAPES["h12_mixed"]
    assert workloads.shape_named("h2_1x70+2x1+1x5") == (2, [70, 1, 1, 5])
    with pytest.raises(ValueError, match="a shape is"):
        workloads.shape_named("h2_1x70+")


def test_bench_checks_and_times_the_calls_of_hosts(tmp_path):
    shapes = ["--shapes", "h2_2x1+1x150+1x64", "h2_3x1"]
    assert main(["bench", "kda", "--served", *shapes, "--peers", "--output", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "served.json").read_text())["rows"]
    assert len(rows) == 2 * len(workloads.GATES)
    for results in (row["results"] for row in rows):
        assert list(results) == ["tilewright", "plain", "channel_strided"]
        assert list(results["tilewright"]["errors"]) == ["output", "state", "snapshot"]
        assert all(x["us"] > 0 for x in results.values())


def test_the_calls_of_hosts_have_their_layouts(monkeypatch):
    monkeypatch.setattr(host_calls, "chunk_kda", spy := mock.Mock(wraps=tilewright.chunk_kda))
    workload = workloads.make_workload(2, [1, 130, 64], "bounded_slow", DEVICE)
    host_calls.served(workload, "torch")()
    host_calls.channel_strided(workload, "torch")()
    served, strided = (call.kwargs for call in spy.call_args_list)
    assert served["snapshot_offsets"].tolist() == [0, 128, 0]
    assert [served[name].stride()[1:] for name in "qkv"] == [(3 * 2 * 128, 128, 1)] * 3
    assert [strided[name].stride()[1:] for name in "qkv"] == [(1, 128 * 195, 195)] * 3
    assert strided["g"].dtype == torch.float32


@pytest.mark.parametrize("name", ["tilewright", "channel_strided"])
def test_bench_fails_if_the_last_result_of_any_of_our_calls_is_wrong(name, tmp_path, monkeypatch):
    def spoilt(workload, backend, bind=kda.SERVED_CALLS[name]):
        *rest, last = bind(workload, backend)()
        return lambda: (*rest, last * 1.01)

    monkeypatch.setitem(kda.SERVED_CALLS, name, spoilt)
    command = ["bench", "kda", "--served", "--shapes", "h2_1x70", "--gates", "softplus", "--peers"]
    assert main([*command, "--output", str(tmp_path)]) == 1


def test_a_peer_that_is_wrong_or_fails_is_reported_and_not_timed(monkeypatch, short_shapes):
    def overflowing(workload):
        return lambda: tuple(x * torch.inf for x in peers.tilewright(workload)())

    def broken(workload):
        raise OSError("no such library")

    for bind in (overflowing, broken, peers.flashkda):
        monkeypatch.setitem(peers.PEERS, bind.__name__, peers.Peer(bind, lambda: True))
    names = ["overflowing", "broken", "flashkda"]
    report = kda.run_benchmark(["h32_1x2048"], ["softplus"], names, "auto", print)
    results = [report.rows[0].results[name] for name in names]
    assert [(m.status, m.us) for m in results] == [("wrong", None), ("failed", None), ("unsupported", None)]
    assert "no such library" in report.to_markdown()
    assert json.loads(report.to_json())["rows"][0]["results"]["overflowing"]["output_error"] is None


@pytest.mark.skipif(HAS_GPU, reason="is about machines with no GPU")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo --backend hopper", "needs a Hopper GPU"),
        ("bench kda --peers fla", "peers need a GPU"),
        ("bench gdn", "needs a GPU"),
        ("bench serving", "needs a GPU"),
        ("bench server --host sglang", "bench server needs"),
        ("bench server --host sglang --models kimi-k3", "cannot load the random model kimi-k3"),
        ("bench layer", "needs a GPU"),
        ("bench passes", "needs a GPU"),
    ],
)
def test_what_cannot_run_here_gets_a_message_and_leaves_no_files(
    command, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
