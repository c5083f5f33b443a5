"""Describing a launch without its tensors, as the compiler and the launchers need it.

`kernel[grid](...)` inspects every argument on every call, and compiles anew when an integer becomes 1
or a multiple of 16. Here a launch is described once for each plan, and its signature holds no fact
about an integer's value, so a new length never compiles anything.

Arguments map to kernel parameters by their Python type:

| Argument                   | Parameter                                  |
|----------------------------|--------------------------------------------|
| `int`, `float`             | int64, float32                             |
| `None`, `tl.constexpr(x)`  | a compile-time constant                    |
| `Buffer`                   | a pointer, known to be aligned if it is so |
| `TensorMap`                | a TMA descriptor (top level only)          |
| a tuple of the above       | a tuple, with the same fields if named     |

End a tuple that holds other tuples with a constant. Otherwise Triton 3.6 can keep a stale type for it, and
the constants nested in it turn into None after a loop or a branch.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from tilewright.runtime.tensors import VECTOR_BYTES, Buffer

Path = tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A tensor as TMA sees it. It has the fields that Triton's launcher reads from a `TensorDescriptor`."""

    base: Any
    """A `Buffer`, or at a launch its tensor."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block_shape: tuple[int, ...]
    layout: Any
    padding: str = "zero"
    round_f32_to_tf32: bool = False


class Kernel:
    """A Triton or Gluon function and its compiler options."""

    def __init__(self, function: JITFunction, pdl: bool = False, **options: Any) -> None:
        """A kernel with `pdl` may start before the previous one ends: see `tilewright.primitives.pdl`."""
        self.function = function
        self.options = {"enable_fp_fusion": True, **options, **({"launch_pdl": True} if pdl else {})}

    def __call__(self, programs: int, *args: Any, **named: Any) -> "Launch":
        """Describes a launch. The kernel's last parameters are compile-time constants, given by name."""
        rest = [tl.constexpr(named[name]) for name in self.function.arg_names[len(args) :]]
        return Launch(self, programs, (*args, *rest))


class Launch(NamedTuple):
    kernel: Kernel
    programs: int
    """The grid's size. It has one axis: only the first can pass 65,535, and MXFP4's upcast needs that."""
    args: tuple[Any, ...]


def constants(**fields: Any) -> dict[str, tl.constexpr]:
    """Makes these fields of a record compile-time constants."""
    return {name: tl.constexpr(value) for name, value in fields.items()}


class Signature:
    """What the compiler may assume about a launch's arguments."""

    def __init__(self, launch: Launch) -> None:
        self.constants: dict[Path, Any] = {}
        self.attributes: dict[Path, Any] = {}
        named = zip(launch.kernel.function.arg_names, launch.args, strict=True)
        self.types = {name: self._add(arg, (i,)) for i, (name, arg) in enumerate(named)}

    def key(self) -> tuple[Any, ...]:
        return tuple(self.types.values()), tuple(self.constants.items()), tuple(self.attributes)

    def _add(self, arg: Any, path: Path) -> Any:
        if arg is None or isinstance(arg, tl.constexpr):
            self.constants[path] = None if arg is None else arg.value
            return "constexpr"
        if isinstance(arg, tuple):
            return tuple.__new__(type(arg), [self._add(item, (*path, i)) for i, item in enumerate(arg)])
        if isinstance(arg, TensorMap):
            return f"tensordesc<{_type_name(arg.base.dtype)}{list(arg.block_shape)},{arg.layout!r}>"
        if isinstance(arg, Buffer):
            if arg.aligned:
                self.attributes[path] = [["tt.divisibility", VECTOR_BYTES]]
            return f"*{_type_name(arg.dtype)}"
        return {int: "i64", float: "fp32"}[type(arg)]


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    return mangle_type(MockTensor(dtype)).removeprefix("*")


def element_type(dtype: torch.dtype) -> tl.dtype:
    return tl.dtype(_type_name(dtype))


def parameters(args: tuple[Any, ...]) -> Iterator[int | float | Buffer | TensorMap]:
    """The arguments that reach the GPU, in order."""
    for arg in args:
        if isinstance(arg, tuple):
            yield from parameters(arg)
        elif arg is not None and not isinstance(arg, tl.constexpr):
            yield arg
