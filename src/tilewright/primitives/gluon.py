"""What every Gluon kernel here needs, and how it differs between Triton releases."""

import ctypes
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import _core, _semantic
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from tilewright.runtime.kernel import TensorMap
from tilewright.runtime.tensors import Buffer

# After it compiles a kernel, Triton 3.9 holds on to this module's globals for good, and nanobind lists
# them as leaks at exit. Python empties the globals of any module that is still alive then; so keep it alive.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_semantic))

# Renamed after 3.6. The old copy names remain as stubs that raise, so the new name is tried first.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

WIDEST_SWIZZLE = 128
"""In bytes."""
_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@_core.builtin
def capability(_semantic: Any = None) -> gl.constexpr:
    """The compute capability being compiled for, such as 90. Triton's own query asks the driver."""
    return gl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")))


def tensor_map(
    base: Buffer, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]
) -> TensorMap:
    """A TMA view, with the widest swizzle that the box allows."""
    size = base.dtype.itemsize
    layout = gl.NVMMASharedLayout(
        swizzle_byte_width=min(size * box[-1], WIDEST_SWIZZLE), element_bitwidth=8 * size, rank=len(box)
    )
    return TensorMap(base, shape, strides, box, layout)


@gluon.jit
def reinterpret(
    buffer: gl.shared_memory_descriptor, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr
) -> gl.shared_memory_descriptor:
    if _PUBLIC_REINTERPRET:
        return buffer.reinterpret(dtype, shape, layout)
    else:
        return buffer._reinterpret(dtype, shape, layout)


@gluon.constexpr_function
def powers_of_two(first: int, end: int) -> list[int]:
    """The powers of two from `first` up to, and without, `end`: the bases of a linear layout."""
    return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


@gluon.jit
def pinned(indices: gl.tensor) -> gl.tensor:
    """Keeps what is computed from these inside the loop. LLVM would hoist it all, and then spill it."""
    return indices + gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def late_zero() -> gl.tensor:
    """A float32 zero that ptxas cannot see through. It comes from the clock, so nothing moves across it."""
    ZERO: gl.constexpr = "{ .reg .b32 t; mov.b32 t, %clock_hi; and.b32 $0, t, 0x80000000; }"
    return gl.inline_asm_elementwise(ZERO, "=r", [], gl.float32, is_pure=False, pack=1)


@gluon.jit
def end_basic_block() -> None:
    """Keeps earlier loads early. Within one basic block, ptxas would sink a prefetch to the block's end.

    This branches around a fence, always, since a grid's second size is 1.
    """
    SKIP: gl.constexpr = (
        "{ .reg .pred p; mov.b32 $0, %nctaid.y; setp.eq.b32 p, $0, 1; @p bra.uni END; fence.sc.gpu; END: }"
    )
    gl.inline_asm_elementwise(SKIP, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def from_lane(x: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """Broadcasts one lane's int32 to its whole warp. ptxas then knows it to be uniform."""
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", [x, gl.to_tensor(LANE)], gl.int32, False, 1)


@gluon.jit
def any_lane(x: gl.tensor) -> gl.tensor:
    """Whether any of 32 booleans is true, where each warp has them all, one in each lane."""
    return gl.max(x.to(gl.int32), 0) != 0


@gluon.jit
def prefetch(pointers: gl.tensor) -> None:
    """Starts to bring these addresses to L2."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """`x` in float32. For the upper bf16 of a register, `.to` takes two instructions rather than one."""
    if x.dtype == gl.bfloat16:
        UNPACK: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return gl.inline_asm_elementwise(UNPACK, "=&r,=r,r", [x], gl.float32, True, 2)
    else:
        return x.to(gl.float32)
