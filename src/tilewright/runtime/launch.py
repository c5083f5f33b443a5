"""Compiling and launching Triton and Gluon kernels, without the cost of Triton's dispatcher.

`kernel[grid](...)` inspects every argument on every call, and compiles anew when an integer becomes 1
or a multiple of 16. Here a kernel's signature is worked out once for each plan, and holds no fact
about an integer's value, so a new length never compiles anything.

Arguments map to kernel parameters by their Python type:

| Argument                   | Parameter                                  |
|----------------------------|--------------------------------------------|
| `int`, `float`             | int64, float32                             |
| `None`, `tl.constexpr(x)`  | a compile-time constant                    |
| tensor                     | a pointer, known to be aligned if it is so |
| `TensorMap`                | a TMA descriptor (top level only)          |
| `NamedTuple` of the above  | a tuple with the same fields               |
"""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITFunction, mangle_type

from tilewright.runtime.tensors import VECTOR_BYTES

Path = tuple[int, ...]


class TensorMap(NamedTuple):
    """A matrix as TMA sees it. Stands in for Gluon's `TensorDescriptor`, whose checks are slow."""

    base: torch.Tensor
    shape: tuple[int, int]
    strides: tuple[int, int]
    block_shape: tuple[int, int]
    layout: Any
    padding: str = "zero"
    round_f32_to_tf32: bool = False


class Signature:
    """What the compiler may assume about a kernel's arguments."""

    def __init__(self, names: list[str], args: tuple[Any, ...]) -> None:
        self.constants: dict[Path, Any] = {}
        self.attributes: dict[Path, Any] = {}
        self.types = {
            name: self._add(arg, (i,)) for i, (name, arg) in enumerate(zip(names, args, strict=True))
        }

    def key(self) -> tuple[Any, ...]:
        return tuple(self.types.values()), tuple(self.constants.items()), tuple(self.attributes)

    def _add(self, arg: Any, path: Path) -> Any:
        if arg is None or isinstance(arg, tl.constexpr):
            self.constants[path] = None if arg is None else arg.value
            return "constexpr"
        if isinstance(arg, TensorMap):
            return f"tensordesc<{mangle_type(arg.base)[1:]}{list(arg.block_shape)},{arg.layout!r}>"
        if isinstance(arg, tuple):
            return type(arg)(*(self._add(item, (*path, i)) for i, item in enumerate(arg)))
        if isinstance(arg, torch.Tensor):
            if arg.data_ptr() % VECTOR_BYTES == 0:
                self.attributes[path] = [["tt.divisibility", VECTOR_BYTES]]
            return mangle_type(arg)
        return {int: "i64", float: "fp32"}[type(arg)]


_binaries: dict[tuple[Any, ...], CompiledKernel] = {}
_compiling = threading.Lock()


class Kernel:
    """A kernel and its compiler options, as one plan uses it.

    The first launch fixes the device and the signature. The owner must keep types, constants and the
    alignment of tensors the same from then on.
    """

    def __init__(self, function: JITFunction, **options: int) -> None:
        self.function = function
        self.options = {"enable_fp_fusion": True, **options}
        self._binary: CompiledKernel | None = None

    def compile(self, args: tuple[Any, ...], target: GPUTarget) -> CompiledKernel:
        """Needs no GPU."""
        signature = Signature(self.function.arg_names, args)
        kind = GluonASTSource if self.function.is_gluon() else ASTSource
        source = kind(self.function, signature.types, signature.constants, signature.attributes)
        return triton.compile(source, target=target, options=self.options)

    def launch(self, programs: int, args: tuple[Any, ...], stream: int) -> None:
        binary = self._binary or self._load(args)
        binary.run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args)

    def _load(self, args: tuple[Any, ...]) -> CompiledKernel:
        signature = Signature(self.function.arg_names, args)
        key = (self.function, torch.cuda.current_device(), signature.key(), *self.options.items())
        with _compiling:
            if key not in _binaries:
                binary = self.compile(args, triton.runtime.driver.active.get_current_target())
                _ = binary.run  # loads the module, which sets `binary.function`
                _binaries[key] = binary
        self._binary = _binaries[key]
        return self._binary


Launch = tuple[Kernel, int, tuple[Any, ...]]
"""A kernel, the size of its one-dimensional grid, and its arguments."""


def enqueue(launches: Iterable[Launch], device: torch.device) -> None:
    """Launches on the current stream of `device`."""
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return enqueue(launches, device)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    for kernel, programs, args in launches:
        kernel.launch(programs, args, stream)


def interpret(launches: Iterable[Launch], device: torch.device) -> None:
    """As `enqueue`, under `TRITON_INTERPRET=1`."""
    for kernel, programs, args in launches:
        kernel.function[(programs,)](*args)
