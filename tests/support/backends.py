"""The backends that can run here, as each op's dispatcher sees it."""

import pytest

from tilewright.kda.backward.dispatch import BACKWARD
from tilewright.runtime.device import default_device, describe_device
from tilewright.selfcheck import conv, kda, linear, moe


def _kernels(suite):
    with default_device() as where:
        problem, device = suite.typical(), describe_device(where)
    return [x.name for x in suite.dispatcher.backends if x.launches and not x.decline(problem, device)]


KERNELS = {"kda": _kernels(kda.SUITE), "linear": _kernels(linear.SUITE), "conv": _kernels(conv.SUITE)}
"""The names of the backends that launch kernels, fastest first."""
KERNELS["moe"] = _kernels(moe.SUITE)
KERNELS["backward"] = [name for name in KERNELS["kda"] if name in BACKWARD.names]
KERNELS["portable"] = KERNELS["kda"][-1:]


def marked(backend, value=None):
    """A test's parameter, with the marker of its backend."""
    return pytest.param(value or backend, marks=getattr(pytest.mark, backend))
