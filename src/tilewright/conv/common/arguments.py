"""Packs a call's buffers into the arguments that the shared device functions take."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.conv.common.pack import Axis, StockWeight, Unpacked, conv_input, conv_scales, conv_weights
from tilewright.conv.common.work import ConvWork
from tilewright.conv.packing import Packing
from tilewright.conv.problem import ConvProblem
from tilewright.epilogues.store import EpilogueArguments, epilogue_arguments
from tilewright.primitives.matrices import Matrix, in_vectors, matrix
from tilewright.runtime.kernel import Kernel, Launch, constants
from tilewright.runtime.tensors import VECTOR_BYTES, Buffer, View, cdiv, contiguous_spec

NO = tl.constexpr(0)


class ConvCall(NamedTuple):
    """A problem, and stand-ins for its tensors. A program takes the inputs, scratch, and then the outputs."""

    problem: ConvProblem
    packing: Packing

    @property
    def packed(self) -> Buffer:
        return Buffer(self.problem.inputs, self.problem.dtype)

    @property
    def scales(self) -> Buffer:
        return Buffer(self.problem.inputs, torch.float32, offset=self.packing.scales_offset)

    @property
    def x(self) -> View:
        """The input as the product reads it."""
        problem, packing = self.problem, self.packing
        if not packing.copy_length:
            return problem.x
        shape = problem.batch, packing.copy_length, problem.options.groups * packing.in_channels
        spec = contiguous_spec(shape, problem.dtype, problem.device)
        return View(problem.inputs, spec, offset=packing.copy_offset)

    def work(self, block_m: int, block_n: int, block_k: int, groups: int) -> ConvWork:
        """Describes the work for tiles of this size.

        A kernel that sees all channels as one group says so in `groups`.
        """
        problem, options = self.problem, self.problem.options
        width = problem.out_channels * options.groups // groups
        row_tiles, channel_tiles = cdiv(problem.out_length, problem.phases * block_m), cdiv(width, block_n)
        sign, common = -1 if options.transposed else 1, math.gcd(options.dilation, problem.phases)
        return ConvWork(
            tiles=problem.batch * row_tiles * channel_tiles * groups * problem.phases,
            row_tiles=row_tiles,
            channel_tiles=channel_tiles,
            groups=groups,
            phases=problem.phases,
            stride=problem.in_stride,
            padding=-sign * options.left,
            dilation=sign * options.dilation,
            taps=problem.taps,
            tap_step=problem.phases // common,
            inverse=pow(options.dilation // common, -1, problem.phases // common),
            k_tiles=self.packing.in_channels // block_k,
            vectors=in_vectors(width, problem.dtype)[0],
        )

    def epilogue(self, groups: int) -> EpilogueArguments:
        problem = self.problem
        outputs = [Buffer(n, problem.dtype) for n, _ in enumerate(problem.graph.outputs, problem.inputs + 1)]
        width = problem.out_shape[-2] // groups
        return epilogue_arguments(problem.graph, problem.operands, outputs, problem.out_length, width, groups)

    def preparation(
        self, groups: int, pdl: bool, interleaved: bool = False, tf32: bool = False, packs: bool = True
    ) -> list[Launch]:
        """The launches that find weight norm's scales, pack the weight and copy the input, if need be."""
        problem, packing, launches = self.problem, self.packing, []
        if problem.magnitude and problem.options.transposed and not (packs and packing.inputs_first):
            source, kernel = self._read_weight(conv_scales, problem.out_channels, pdl)
            launches.append(kernel(problem.weight.spec.shape[0], source, self.scales, PDL=pdl))
        if packs:
            launches.append(self._pack_weight(pdl, interleaved, tf32))
        return [*launches, self._copy_input(groups, pdl)] if packing.copy_length else launches

    def unpacked(self) -> Unpacked:
        """For a weight that has one tap, or one input channel in a group."""
        weight, magnitude = self.problem.weight, self.problem.magnitude
        shape, (pitch, *steps) = weight.spec.shape, weight.spec.strides
        axis = int(shape[1] == 1)
        rows = weight.spec._replace(
            shape=torch.Size((shape[0], shape[1 + axis])), strides=(pitch, steps[axis])
        )
        return Unpacked(
            matrix(weight._replace(spec=rows)),
            magnitude and _scalars(magnitude),
            tl.constexpr(magnitude is not None),
        )

    def _read_weight(self, function: Any, channels: int, pdl: bool) -> tuple[StockWeight, Kernel]:
        """Sizes a kernel whose programs each read all taps of so many channels."""
        problem, weight = self.problem, matrix(self.problem.weight)
        taps = min(1 << (problem.taps - 1).bit_length(), 16)
        block = min(1 << (channels - 1).bit_length(), 4096 // taps, 1024)
        weight = _scalars(problem.weight) if problem.taps % weight.VECTOR.value else weight
        source = StockWeight(
            weight=weight,
            magnitude=problem.magnitude and _scalars(problem.magnitude),
            channels=problem.weight.spec.shape[1],
            taps=problem.taps // weight.VECTOR.value,
            **constants(BLOCK=block, TAPS=taps),
        )
        return source, Kernel(function, num_warps=min(cdiv(taps * block, 512), 4), pdl=pdl)

    def _pack_weight(self, pdl: bool, interleaved: bool, tf32: bool) -> Launch:
        problem, packing = self.problem, self.packing
        order = tl.constexpr(VECTOR_BYTES // problem.dtype.itemsize) if interleaved else NO
        inputs = Axis(problem.in_channels, packing.in_channels, NO)
        outputs = Axis(problem.out_channels, packing.out_channels, order)
        outer, inner = (inputs, outputs) if packing.inputs_first else (outputs, inputs)
        source, kernel = self._read_weight(conv_weights, inner.padded, pdl)
        return kernel(
            problem.options.groups * outer.padded,
            *(source, self.scales, self.packed, outer, inner),
            VECTOR=in_vectors(inner.padded, problem.dtype)[1].value,
            SWAPS=problem.options.transposed and not packing.inputs_first,
            TF32=tf32,
            NORMED=problem.magnitude is not None,
            PDL=pdl,
        )

    def _copy_input(self, groups: int, pdl: bool) -> Launch:
        problem, x, x_copy = self.problem, self.problem.x, self.x
        (batch, length, width), (plane, pitch, step) = x_copy.spec.shape, x.spec.strides
        if not (time_first := pitch != 1):
            swapped = torch.Size((batch, x.spec.shape[2], problem.length))
            x = x._replace(spec=x.spec._replace(shape=swapped, strides=(plane, step, pitch)))
        target, rows, columns = matrix(x_copy), 64, 32
        channels = Axis(problem.x.spec.shape[2] // groups, width // groups // target.VECTOR.value, NO)
        programs = batch * cdiv(length, rows) * groups * cdiv(width // groups, columns)
        args = programs, _scalars(x), target, Axis(problem.length, length, NO), channels, groups
        kernel = Kernel(conv_input, num_warps=4, pdl=pdl)
        return kernel(*args, ROWS=rows, COLUMNS=columns, TIME_FIRST=time_first, PDL=pdl)


def _scalars(view: View) -> Matrix:
    """Claims no alignment, which would depend on lengths and so compile anew for some."""
    plane, pitch, step = view.spec.strides
    data = Buffer(view.position, view.spec.dtype, aligned=False)
    return Matrix(data, plane, pitch, tl.constexpr(1) if step == 1 else step, tl.constexpr(1))
