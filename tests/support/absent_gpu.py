"""Runs tests in a process whose Triton compiles for a GPU that is not there, and only records launches.

A kernel that was defined under `TRITON_INTERPRET` cannot be compiled, hence the other process.
"""

import atexit
import contextlib
import functools
import importlib
import multiprocessing
import os
import types
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import ClassVar, NamedTuple
from unittest import mock

import pytest
import triton
from triton.compiler import CompiledKernel

from tests.support.binaries import read_binary
from tilewright.compiler.ir import parse
from tilewright.compiler.pipeline import Specialisation
from tilewright.runtime.binaries import compile_for, target_of
from tilewright.runtime.cache import clear_caches
from tilewright.runtime.device import SHARED_LIMITS, Device
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.kernel import Signature

TARGETS = {arch: target_of(arch) for arch in SHARED_LIMITS}


class Launched(NamedTuple):
    hash: str
    grid: tuple
    args: tuple


class Driver:
    """Each target is a device of its own, since Triton remembers a device's target."""

    launches: ClassVar = []
    """Shared, since a binary keeps the launcher of the driver that loaded it."""

    def __init__(self, arch):
        self.arch, self.utils = arch, self
        self.launches.clear()

    def get_current_target(self):
        return TARGETS[self.arch]

    def get_current_device(self):
        return list(TARGETS).index(self.arch)

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_LIMITS[self.arch]}

    def load_binary(self, name, binary, shared, device):
        return 1, 1, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        return lambda *call: self.launches.append(Launched(metadata.hash, call[:3], call[9:]))


def use(arch):
    triton.runtime.driver.set_active(driver := Driver(arch))
    return driver


def problem_of(dispatcher, call):
    """The problem that `call` hands to the dispatcher. The call goes no further."""
    clear_caches()
    with (
        mock.patch.object(dispatcher, "dispatch", side_effect=LookupError) as spy,
        pytest.raises(LookupError),
    ):
        call()
    return spy.call_args.args[0]


def device_of(arch):
    """A GPU of this architecture and an H100's size."""
    return Device("absent", arch, triton.__version__, multiprocessors=132, l2_bytes=50 << 20)


def select(dispatcher, call, arch, backend="auto"):
    """The dispatcher's choice for `call`."""
    return dispatcher.select(problem_of(dispatcher, call), device_of(arch), backend)


@contextlib.contextmanager
def binaries_needed(arch):
    """Yields a set that afterwards tells apart the binaries which the calls in the context would compile."""
    clear_caches()
    with mock.patch.object(Dispatcher, "dispatch", autospec=True, side_effect=Dispatcher.dispatch) as spy:
        yield (needed := set())
    for dispatcher, problem, *_ in (call.args for call in spy.call_args_list):
        launches = dispatcher.select(problem, device_of(arch)).launches()
        needed.update((x.kernel.function.__name__, Signature(x).key()) for x in launches)


def compile_call(dispatcher, call, arch, backend="auto"):
    return [
        compile_for(launch, TARGETS[arch]) for launch in select(dispatcher, call, arch, backend).launches()
    ]


def build(dispatcher, call, arch, backend="auto"):
    """A `Binary` for each kernel that `call` would launch."""
    return [read_binary(kernel) for kernel in compile_call(dispatcher, call, arch, backend)]


def stop_at_ttir():
    """In this context a pass's binary is only its TTIR: quick to make, but not to be launched."""

    def compile_ttir(variant, text=None, **options):
        module = variant.run_front_end() if text is None else parse(text, variant.toolchain.new_context())
        variant.toolchain.run_stages(module, ["ttir"])
        binary = object.__new__(CompiledKernel)
        binary.asm, binary.module = {"ttir": module.str_nodebug()}, None
        binary.metadata = types.SimpleNamespace(shared=0)
        return binary

    return mock.patch.object(Specialisation, "compile", compile_ttir)


def code(binary):
    """PTX without what only says where its source was."""
    lines = (
        line.partition("//")[0].strip() for line in binary.asm["ptx"].partition("\t.file")[0].splitlines()
    )
    return [line for line in lines if line and not line.startswith((".loc\t", "$L__tmp"))]


def compiles(test):
    """Moves a test to the compiling process, where sm_80 is active and a pass's warning is an error."""

    @functools.wraps(test)
    def submit(**arguments):
        _compiler().submit(_run, test.__module__, test.__name__, arguments).result()

    return pytest.mark.compiles(submit)


@functools.cache
def _compiler():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(
        os.environ, TRITON_INTERPRET="0", TRITON_DEFAULT_FP_FUSION="1", CUDA_VISIBLE_DEVICES=""
    ):
        pool.submit(int).result()  # starts the process
    atexit.register(pool.shutdown)
    return pool


def _run(module, name, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__
    use("sm_80")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            test(**arguments)
        except pytest.fail.Exception as failure:  # it cannot be pickled
            raise AssertionError(str(failure)) from failure
