"""Compiling launches, side by side and once in a process."""

import ast
import inspect
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITCallable

from tilewright.runtime.device import describe_device
from tilewright.runtime.kernel import Launch, Signature
from tilewright.runtime.warm_up import report_compiles

_binaries: dict[tuple[Any, ...], Future[CompiledKernel]] = {}
_lock = threading.Lock()
"""Guards `_binaries`, and is never held while anything compiles."""


def target_of(arch: str) -> GPUTarget:
    if arch.startswith("gfx"):
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)


def compile_for(launch: Launch, target: GPUTarget) -> CompiledKernel:
    """Compiles a launch's kernel, or reads it from Triton's disk cache. It needs no GPU."""
    function, signature = launch.kernel.function, Signature(launch)
    source_key(function)
    kind = GluonASTSource if function.is_gluon() else ASTSource
    source = kind(function, signature.types, signature.constants, signature.attributes)
    return triton.compile(source, target=target, options=launch.kernel.options)


def compile_all(launches: Sequence[Launch], device: torch.device) -> list[CompiledKernel]:
    """Returns each launch's binary. New ones compile in threads, since most of that work releases the GIL.

    A caller waits only for the binaries that it needs, whichever thread asked for them first.
    """
    target, started, new = target_of(describe_device(device).arch), time.perf_counter(), []
    keys = [
        (source_key(x.kernel.function), device, Signature(x).key(), *x.kernel.options.items())
        for x in launches
    ]
    with ThreadPoolExecutor(thread_name_prefix="tilewright-compile") as pool:
        with _lock:
            for key, launch in zip(keys, launches, strict=True):
                if key not in _binaries or (_binaries[key].done() and _binaries[key].exception()):
                    _binaries[key] = pool.submit(compile_for, launch, target)
                    new.append(launch.kernel.function.__name__)
            futures = [_binaries[key] for key in keys]
        _ = triton.runtime.driver.active  # its first use builds a C module, which can overlap too
    report_compiles(new, time.perf_counter() - started)
    return [future.result() for future in futures]


def source_key(function: JITCallable) -> str:
    """Triton's hash of a function's source, made the same in every process so that its disk cache hits.

    Triton 3.6 adds a callee's constants to the caller's hash only if the callee has been hashed before,
    which would depend on the order of a program's calls. So callees are hashed first.
    """
    if function.hash is None:
        for node in ast.walk(function.parse()):
            callee = _resolve(node, function.fn.__globals__)
            if isinstance(callee, JITCallable) and callee is not function:
                source_key(callee)
    return function.cache_key


def _resolve(node: ast.AST, names: dict[str, Any]) -> Any:
    """What `name` or `module.name` stands for, or None."""
    if isinstance(node, ast.Attribute):
        module = _resolve(node.value, names)
        is_ours = inspect.ismodule(module) and module.__name__.startswith("tilewright.")
        return getattr(module, node.attr, None) if is_ours else None
    return names.get(node.id) if isinstance(node, ast.Name) else None
