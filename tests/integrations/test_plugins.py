"""When a plugin replaces its host's kernels, and what the log says when it does not."""

import importlib.metadata
import sys

import pytest

from tilewright.integrations import sglang, vllm
from tilewright.integrations.plugins import Plugin, Seam

PLUGIN = Plugin(host="server", tested="0.35.0")
SEAM = Seam(__name__, "stock_kernel", "q k scale track")


def stock_kernel(q, k, *, scale=None, **kwargs):
    return kwargs.get("track")


@pytest.fixture
def host(monkeypatch):
    """Sets the version that every host seems to have, and the switch."""

    def set_up(version="0.35.0", switch="1"):
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
        monkeypatch.setenv("TILEWRIGHT_SERVER", switch)

    return set_up


@pytest.mark.parametrize("version", ["0.35.0", "0.35.1", "0.35.0.post1", "0.35.2rc1+cu130"])
def test_a_patch_release_works_without_a_word(version, host, caplog):
    host(version)
    assert PLUGIN.may_replace("sm_90", [SEAM])
    assert not caplog.records


@pytest.mark.parametrize("version", ["0.36.0", "0.3.5", "1.35.0"])
def test_another_release_with_the_same_seams_works_with_one_warning(version, host, caplog):
    host(version)
    assert all(PLUGIN.may_replace("sm_90", [SEAM]) for _ in range(3))
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert f"tested with server 0.35.0, not {version}" in record.message


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"module": "no_such_module"}, "no_such_module.stock_kernel is missing"),
        ({"name": "renamed"}, "test_plugins.renamed is missing"),
        ({"name": "PLUGIN"}, "PLUGIN is no longer a function with source"),
        ({"parameters": "q k track"}, "stock_kernel now takes scale"),
        ({"parameters": "q k scale"}, "stock_kernel now takes track"),
        ({"parameters": "q k v scale track"}, "stock_kernel no longer takes v"),
        ({"parameters": "k q scale track"}, "stock_kernel takes its parameters in another order"),
    ],
)
@pytest.mark.parametrize("switch", ["1", "force"])
def test_a_seam_that_has_changed_is_named_and_left_alone(change, reason, switch, host, caplog):
    host("0.35.1", switch)
    assert not PLUGIN.may_replace("sm_90", [SEAM, SEAM._replace(**change)])
    (record,) = caplog.records
    assert "the stock kernels of server 0.35.1 will run" in record.message
    assert reason in record.message


@pytest.mark.parametrize("arch", ["sm_80", "sm_100", "sm_120", "gfx950"])
def test_a_gpu_with_no_measured_gain_keeps_the_stock_kernels_unless_forced(arch, host, caplog):
    host()
    assert not PLUGIN.may_replace(arch, [SEAM])
    assert f"has not been measured faster on {arch}; TILEWRIGHT_SERVER=force" in caplog.text
    host(switch="force")
    assert PLUGIN.may_replace(arch, [SEAM])


@pytest.mark.parametrize(("switch", "on"), [(None, False), ("0", False), ("1", True), ("force", True)])
@pytest.mark.parametrize(
    ("module", "seam"),
    [(vllm, "vllm.model_executor.custom_op"), (sglang, "sglang.srt.plugins.hook_registry")],
)
def test_a_plugin_reaches_for_its_host_only_once_the_user_opts_in(
    module, seam, switch, on, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, seam, None)  # importing it raises, even where it is installed
    monkeypatch.setattr("tilewright.runtime.log.logger.parent", vllm.logger.parent)
    monkeypatch.setattr(vllm.logging.getLogger("vllm"), "propagate", True)
    monkeypatch.delenv(module.PLUGIN.switch, raising=False)
    if switch is not None:
        monkeypatch.setenv(module.PLUGIN.switch, switch)
    module.register()
    assert [f"will run: {seam}." in x.message for x in caplog.records] == [True] * on
