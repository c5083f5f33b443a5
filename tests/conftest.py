"""One suite for every backend that can run here.

Without a GPU that is the PyTorch form, and the portable kernels in Triton's interpreter.
"""

import importlib.util
import os
import tomllib
from pathlib import Path

import pytest
import torch

pytest.register_assert_rewrite("cases", "products")

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

KERNELS = ["triton"] if importlib.util.find_spec("triton") else []
if HAS_GPU and torch.cuda.get_device_capability() == (9, 0):
    KERNELS.insert(0, "hopper")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure():
    """Triton's interpreter gives a comparison its operands' type. From 3.9 on it then refuses such a mask."""
    if HAS_GPU or not KERNELS:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def typed_binary_op(self, *args):
        result = binary_op(self, *args)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    InterpreterBuilder.binary_op = typed_binary_op


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=[*KERNELS, "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=KERNELS)
def kernels(request):
    """The backends that launch kernels of their own."""
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """`torch.empty` returns NaN, so an output or a scratch row that nothing wrote cannot pass."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def scratch_budget(monkeypatch):
    """Sets the budget in bytes, so that a small input takes several slabs."""
    from tilewright.kda import dispatch, slabs

    def set_budget(size):
        monkeypatch.setattr(slabs, "SCRATCH_BUDGET", size)
        dispatch.find_route.cache_clear()

    yield set_budget
    dispatch.find_route.cache_clear()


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
