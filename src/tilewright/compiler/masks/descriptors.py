"""Descriptor accesses whose author can vouch for their bounds."""

import triton
import triton.language as tl

from tilewright.compiler.ir import Module, Op
from tilewright.compiler.masks import unchecked


@triton.jit
def load(
    desc: tl.tensor_descriptor, offsets: tl.tuple, skip_boundary_check: tl.constexpr = False
) -> tl.tensor:
    """`desc.load(offsets)`.

    `skip_boundary_check` promises that the whole block is in bounds. Under `unmask`, on a GPU without TMA,
    the load then has no mask, and a broken promise is a stray read. Anywhere else it changes nothing.
    """
    if skip_boundary_check:
        return unchecked.load(desc, offsets)
    else:
        return desc.load(offsets)


@triton.jit
def store(
    desc: tl.tensor_descriptor, offsets: tl.tuple, value: tl.tensor, skip_boundary_check: tl.constexpr = False
) -> None:
    """`desc.store(offsets, value)`. `skip_boundary_check` is as in `load`."""
    if skip_boundary_check:
        unchecked.store(desc, offsets, value)
    else:
        desc.store(offsets, value)


def skips_check(module: Module, access: Op) -> bool:
    return any(place.file == unchecked.__file__ for place in module.call_stack(access))
