"""Runs a program through the CUDA driver, with the least host time that Python allows.

Triton's launcher converts every argument, asks the driver about every pointer and encodes every TMA
descriptor on every launch. Here all that is done once. The kernels' parameters point into one table of
addresses, so a call only fills in that table, repoints the descriptors and launches.
"""

import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel

from tilewright.runtime.compat import current_raw_stream
from tilewright.runtime.kernel import Launch, TensorMap, parameters
from tilewright.runtime.tensors import Buffer

DESCRIPTOR_BYTES = 128
"""The size of a `CUtensorMap`, and its alignment."""
SCRATCH_POINTERS = 2
"""Triton ends every kernel's parameters with these. No kernel here asks for its scratch, so they are null."""
SPARE_POINTERS = 4
"""Further null pointers, in case a later Triton ends its parameters with more."""
NULL = bytes(8)

RAW_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
"""The unsigned `CUtensorMapDataType` of each element size. A plain copy needs to know no more."""
TFLOAT32 = 11
"""The `CUtensorMapDataType` with which TMA rounds float32 on the way."""
INTERLEAVE_NONE, L2_PROMOTION_128B, FILL_ZERO = 0, 2, 0
MAY_START_EARLY = (c_uint64 * 9)(6, 1)
"""The `CUlaunchAttribute` for programmatic stream serialisation: its id, and its value."""


class UnsupportedLaunch(Exception):
    """The driver, or the way in which this Triton passes parameters, is not one that we know."""


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`"""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Descriptor:
    """A `CUtensorMap` whose address can change."""

    def __init__(self, tensor_map: TensorMap, encoding: dict[str, Any]) -> None:
        """`encoding` is the compiler's: it splits a block that is wider than its swizzle."""
        self.index, self.offset = tensor_map.base.index, tensor_map.base.offset
        self._tensor_map, self._encoding, self._address = tensor_map, encoding, None
        memory = ctypes.create_string_buffer(2 * DESCRIPTOR_BYTES)
        offset = -ctypes.addressof(memory) % DESCRIPTOR_BYTES
        self.words = (c_uint64 * (DESCRIPTOR_BYTES // 8)).from_buffer(memory, offset)

    def point_at(self, address: Any) -> None:
        if self._address is None:
            self._encode(address)
        elif address != self._address:
            _check(_driver().cuTensorMapReplaceAddress(self.words, c_void_p(address)))
        self._address = address

    def _encode(self, address: int) -> None:
        size, shape = self._tensor_map.base.dtype.itemsize, self._tensor_map.shape[::-1]
        pitches, rank = [size * stride for stride in self._tensor_map.strides[::-1]], len(shape)
        extents = (c_uint64 * rank)(*shape), (c_uint64 * rank)(*pitches[1:])
        box = (c_uint32 * rank)(*self._encoding["block_size"][::-1]), (c_uint32 * rank)(*[1] * rank)
        modes = INTERLEAVE_NONE, self._encoding["swizzle"], L2_PROMOTION_128B, FILL_ZERO
        encode = _driver().cuTensorMapEncodeTiled
        kind = TFLOAT32 if self._tensor_map.round_f32_to_tf32 else RAW_TYPES[size]
        _check(encode(self.words, kind, rank, c_void_p(address), *extents, *box, *modes))
        last_byte = sum((extent - 1) * pitch for extent, pitch in zip(shape, pitches, strict=True))
        if last_byte + 1 < 128 << 10 and _driver_version() <= 13010:
            self.words[1] &= ~(1 << 21)  # these drivers set it wrongly; CUTLASS and Triton clear it too


class Program:
    def __init__(self, launches: list[Launch], binaries: list[CompiledKernel], device: torch.device) -> None:
        self._driver, self._device = _driver(), device.index
        self._context, self._current = _primary_context(device.index).value, (c_void_p * 1)()
        arguments = [list(parameters(launch.args)) for launch in launches]
        pointers = (arg for arg in itertools.chain(*arguments) if isinstance(arg, Buffer))
        self._places = sorted({(arg.index, arg.offset) for arg in pointers})
        self._addresses = (c_uint64 * len(self._places))()
        self._fill = struct.Struct(f"{len(self._places)}Q").pack_into
        self._descriptors: dict[tuple[Any, ...], Descriptor] = {}
        self._launches = []
        self._scalars = []  # owns the memory that `_launches` points to
        for launch, args, binary in zip(launches, arguments, binaries, strict=True):
            values = list(self._lay_out(args, binary))
            function = _load(binary, device.index)
            if not _takes(function, tuple(memoryview(x).nbytes for x in values)):
                raise UnsupportedLaunch(f"{binary.name} takes other parameters than expected")
            table, scalars = tabulate([*values, *[NULL] * SPARE_POINTERS])
            config = _configure(launch.programs, binary)
            self._launches.append((config, byref(config), c_void_p.from_param(function), table))
            self._scalars.append(scalars)
        self._lock = threading.Lock()  # the tables are shared, and ctypes lets other threads run

    def __call__(self, tensors: Sequence[Any]) -> None:
        driver = self._driver
        with self._lock:
            driver.cuCtxGetCurrent(self._current)
            current = self._current[0]
            if current == self._context or (current and _current_device() == self._device):
                return self._enqueue(tensors)  # in a green context too, where PyTorch's own work is
            # Another device is current, or in a new thread none.
            _check(driver.cuCtxPushCurrent_v2(c_void_p(self._context)))
            try:
                self._enqueue(tensors)
            finally:
                driver.cuCtxPopCurrent_v2(None)

    def _enqueue(self, tensors: Sequence[Any]) -> None:
        addresses = [tensors[index].data_ptr() + offset for index, offset in self._places]
        self._fill(self._addresses, 0, *addresses)
        for descriptor in self._descriptors.values():
            descriptor.point_at(tensors[descriptor.index].data_ptr() + descriptor.offset)
        stream = current_raw_stream(self._device)
        for config, reference, function, pointers in self._launches:
            config.stream = stream
            if status := self._driver.cuLaunchKernelEx(reference, function, pointers, None):
                _check(status)

    def _lay_out(self, args: list[Any], binary: CompiledKernel) -> Iterator[Any]:
        """For each of the kernel's parameters, its bytes, or the C value in which a call changes it."""
        encodings = iter(getattr(binary.metadata, "tensordesc_meta", None) or ())
        for arg in args:
            if isinstance(arg, Buffer):
                yield c_uint64.from_buffer(self._addresses, 8 * self._places.index((arg.index, arg.offset)))
            elif isinstance(arg, TensorMap):
                if (encoding := next(encodings, None)) is None:
                    raise UnsupportedLaunch(f"{binary.name} does not say how its descriptors are encoded")
                key = (arg.base, arg.shape, arg.strides, encoding["swizzle"], *encoding["block_size"])
                if key not in self._descriptors:
                    self._descriptors[key] = Descriptor(arg, encoding)
                yield self._descriptors[key].words
                yield from (bytes(x) for x in (*map(c_int32, arg.shape), *map(c_int64, arg.strides)))
            else:
                yield bytes(c_float(arg) if isinstance(arg, float) else c_int64(arg))
        yield from [NULL] * SCRATCH_POINTERS


def tabulate(values: list[Any]) -> tuple[Any, Any]:
    """A table of pointers to the parameters, and the one buffer into which those given as bytes are copied.

    A server has a program for nearly every batch. With an object for each parameter, one would take 60 KB.
    """
    words = b"".join(x.ljust(len(NULL), b"\0") if isinstance(x, bytes) else NULL for x in values)
    scalars = (c_uint64 * len(values)).from_buffer_copy(words)
    first = ctypes.addressof(scalars)
    pointers = (
        first + n * len(NULL) if isinstance(x, bytes) else ctypes.addressof(x) for n, x in enumerate(values)
    )
    return (c_void_p * len(values))(*pointers), scalars


def _configure(programs: int, binary: CompiledKernel) -> LaunchConfig:
    metadata = binary.metadata
    if metadata.num_ctas != 1 or metadata.global_scratch_size or metadata.profile_scratch_size:
        raise UnsupportedLaunch(f"{binary.name} needs a cluster, or Triton's own scratch")
    if getattr(metadata, "instrumentation_mode", None):
        raise UnsupportedLaunch(f"{binary.name} is instrumented")
    attributes = (ctypes.addressof(MAY_START_EARLY), 1) if metadata.launch_pdl else (None, 0)
    return LaunchConfig((programs, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared, None, *attributes)


@functools.cache
def _driver() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise UnsupportedLaunch("this is no NVIDIA GPU")
    driver = ctypes.CDLL("libcuda.so.1")
    if not hasattr(driver, "cuFuncGetParamInfo"):
        raise UnsupportedLaunch("the driver is older than CUDA 12.4")
    return driver


@functools.cache
def _driver_version() -> int:
    _check(_driver().cuDriverGetVersion(byref(version := c_int())))
    return version.value


@functools.cache
def _primary_context(index: int) -> c_void_p:
    """The one that PyTorch uses."""
    _check(_driver().cuDeviceGet(byref(device := c_int()), index))
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context := c_void_p()), device))
    return context


def _current_device() -> int:
    """The device of this thread's context, which must exist."""
    _check(_driver().cuCtxGetDevice(byref(device := c_int())))
    return device.value


@functools.cache
def _load(binary: CompiledKernel, device: int) -> int:
    """Loads a binary, and returns its `CUfunction`. `binary.run` would also build a launcher with gcc."""
    with torch.cuda.device(device):
        load_binary = triton.runtime.driver.active.utils.load_binary
        return load_binary(binary.name, binary.kernel, binary.metadata.shared, device)[1]


@functools.cache
def _takes(function: int, sizes: tuple[int, ...]) -> bool:
    """Whether its first parameters have these sizes. To ask for one more would be an error in a sanitizer."""
    offset, size, describe = c_size_t(), c_size_t(), _driver().cuFuncGetParamInfo
    return all(
        describe(c_void_p(function), c_size_t(n), byref(offset), byref(size)) == 0 and size.value == expected
        for n, expected in enumerate(sizes)
    )


def _check(status: int) -> None:
    if status:
        _driver().cuGetErrorString(status, byref(message := ctypes.c_char_p()))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")
