"""Compiling: no thread waits for another's kernels, and Triton's disk cache is found again."""

import collections
import importlib
import os
import pkgutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl
from triton.runtime.jit import JITFunction

import tilewright
from tests.support.absent_gpu import compiles
from tilewright.runtime import binaries, warm_up
from tilewright.runtime.device import Device
from tilewright.runtime.kernel import Kernel

pytestmark = pytest.mark.sample


def device_functions():
    """Every Triton and Gluon function of the package, by its full name."""
    names = (x.name for x in pkgutil.walk_packages(tilewright.__path__, "tilewright."))
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    members = (x for module in modules for x in vars(module).values() if isinstance(x, JITFunction))
    return {f"{x.fn.__module__}.{x.fn.__name__}": x for x in members}


@compiles
def test_no_kernels_callees_hold_two_constants_of_one_name():
    """Triton's hash would order them by their modules' addresses, which differ from process to process."""
    functions = device_functions()
    assert len(functions) > 100
    for title, function in functions.items():
        binaries.source_key(function)
        values = collections.defaultdict(set)
        for (name, _), (value, _) in function.used_global_vals.items():
            if isinstance(value, tl.constexpr):
                values[name].add(repr(value))
        clashes = [name for name, seen in values.items() if len(seen) > 1]
        assert not clashes, f"{title}: {clashes}"


@pytest.mark.compiles
def test_a_kernels_hash_does_not_depend_on_what_was_compiled_before():
    script = (
        "import sys; from tests.runtime.test_binaries import binaries, device_functions\n"
        "functions = sorted(device_functions().items())[:: int(sys.argv[1])]\n"
        "print(sorted((name, binaries.source_key(x)) for name, x in functions))"
    )
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TRITON_INTERPRET": "0"}}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", script, x], **options) for x in ("1", "-1")
    )
    assert forwards == backwards


@triton.jit
def idle(N: tl.constexpr):
    pass


def compile_all(*numbers):
    return binaries.compile_all([Kernel(idle)(1, N=n) for n in numbers], torch.device("cpu"))


def compiling_with(compile_for):
    device = Device("A100", "sm_80", triton.__version__)
    return mock.patch.multiple(
        binaries, compile_for=compile_for, describe_device=lambda _: device, _binaries={}
    )


@compiles
def test_a_calls_kernels_compile_side_by_side_and_other_threads_do_not_wait():
    both_started, finish = threading.Barrier(3, timeout=60), threading.Event()

    def compile_for(launch, target):
        if (n := launch.args[0].value) in (1, 2):
            both_started.wait()
            assert finish.wait(60)
        return n

    with compiling_with(compile_for), ThreadPoolExecutor() as pool:
        assert compile_all(0) == [0]
        slow = pool.submit(compile_all, 1, 2, 1)
        both_started.wait()
        assert compile_all(0, 3) == [0, 3]  # one that is known, and one that is new
        assert not slow.done()
        finish.set()
        assert slow.result() == [1, 2, 1]


@compiles
def test_a_failure_to_compile_is_raised_and_not_remembered():
    with compiling_with(mock.Mock(side_effect=[OSError("no space left"), "binary"])):
        with pytest.raises(OSError, match="no space left"):
            compile_all(0)
        assert compile_all(0) == compile_all(0) == ["binary"]


@compiles
def test_only_a_compile_after_a_servers_warm_up_is_reported():
    with (
        compiling_with(mock.Mock()),
        mock.patch.multiple(warm_up, logger=(log := mock.Mock()), _is_over=False),
    ):
        compile_all(0)
        for layer in (1, 2):
            with warm_up.warming_up():
                compile_all(layer)
        compile_all(0, 1, 2)
        assert not log.warning.called
        compile_all(2, 3)
    message, names, _ = log.warning.call_args.args
    assert ("compiled after warm-up" in message, names) == (True, "idle")
