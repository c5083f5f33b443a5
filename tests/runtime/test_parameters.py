"""The table through which the driver reads a kernel's parameters."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint64

import pytest

pytest.importorskip("triton")

from tilewright.runtime.cuda import NULL, tabulate


def test_fixed_parameters_are_copied_and_the_others_follow_their_owners():
    addresses, descriptor = (c_uint64 * 2)(), (c_uint64 * 16)(*range(16))
    fixed = [c_int32(-3), c_float(0.5), c_int64(-(1 << 40))]
    table, _scalars = tabulate(
        [bytes(fixed[0]), c_uint64.from_buffer(addresses, 8), descriptor, *map(bytes, fixed[1:]), NULL]
    )
    addresses[1] = 77
    want = [fixed[0], c_uint64(77), descriptor, *fixed[1:], c_uint64(0)]
    assert [ctypes.string_at(x, ctypes.sizeof(y)) for x, y in zip(table, want, strict=True)] == [
        *map(bytes, want)
    ]
