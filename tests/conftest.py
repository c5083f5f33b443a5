"""One suite for every backend that can run here. pyproject.toml explains the markers that select from it.

Without a GPU, the backends are the PyTorch ones, and the portable kernels in Triton's interpreter.
"""

import importlib.util
import os
import tomllib
from pathlib import Path

import hypothesis
import pytest
import torch

MORE_ARCHS = ("sm_86", "sm_89", "sm_103", "sm_120", "gfx950")
"""`make test` compiles for one GPU of each kind of product, and leaves these to `make test-archs`."""
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("tests.support")
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, without a GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("these tests need a GPU, and PyTorch finds none")
    if importlib.util.find_spec("triton") and not HAS_GPU:
        from tests.support import interpreter

        interpreter.adjust()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    from tests.support.backends import KERNELS

    for item in items:
        if item.get_closest_marker("compiles") and _arch_of(item) in MORE_ARCHS:
            item.add_marker(pytest.mark.more_archs)
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if "hopper" not in KERNELS["kda"] and item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
    items[:] = [item for item in items if not _has_no_per_head_form(item)]


def _arch_of(item):
    return item.callspec.params.get("arch") if hasattr(item, "callspec") else None


def _has_no_per_head_form(item):
    markers = {marker.name for marker in item.iter_markers()}
    return "per_head" in markers and markers & {"per_channel", "ampere", "blackwell"}


def pytest_generate_tests(metafunc):
    """Under `backends(op)`, `kernels` is each backend that launches kernels, and `backend` adds "torch"."""
    from tests.support.backends import KERNELS, marked

    if marker := metafunc.definition.get_closest_marker("backends"):
        kernels = KERNELS[marker.args[0]]
        for argument, names in (("kernels", kernels), ("backend", [*kernels, "torch"])):
            if argument in metafunc.fixturenames:
                metafunc.parametrize(argument, [marked(name) for name in names])
    if metafunc.definition.get_closest_marker("both_gates"):
        metafunc.parametrize("gate_form", ["per_channel", marked("per_head")], indirect=True)


@pytest.fixture(autouse=True)
def fresh_plugins(monkeypatch):
    """A plugin warns, replaces a seam and warms up once in a process."""
    from tilewright.integrations import plugins

    plugins._warn_once.cache_clear()
    monkeypatch.setattr(plugins, "_replaced", set())
    monkeypatch.setattr("tilewright.runtime.warm_up._is_over", False)


@pytest.fixture(autouse=True)
def gate_form(request, monkeypatch):
    form = getattr(request, "param", "per_channel")
    monkeypatch.setattr("tests.support.cases.PER_HEAD", form == "per_head")
    return form


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """`torch.empty` returns NaN, so an output or a scratch row that nothing wrote cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def scratch_budget(monkeypatch):
    """Sets the budget in bytes, so that a small input takes several workspace passes."""
    from tilewright.kda.common import workspace
    from tilewright.runtime.cache import clear_caches

    def set_budget(size):
        monkeypatch.setattr(workspace, "SCRATCH_BUDGET", size)
        clear_caches()

    yield set_budget
    clear_caches()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    from tests.support import ranks

    with ranks.start(tmp_path_factory.mktemp("gloo") / "store") as on_ranks:
        yield on_ranks


@pytest.fixture(scope="session")
def entry_point(tmp_path_factory):
    """A folder for `sys.path` with pyproject.toml's plugins, as installing Tilewright would write them."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = (f"[{group}]\ntilewright = {x['tilewright']}\n" for group, x in project["entry-points"].items())
    metadata = tmp_path_factory.mktemp("site") / "tilewright-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tilewright\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("".join(groups))
    return metadata.parent
