"""Packs a call's buffers into the arguments that the shared device functions take."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.conv.common.pack import Axis, Unpacked, conv_input, conv_weights
from tilewright.conv.common.work import ConvWork
from tilewright.conv.packing import Packing
from tilewright.conv.problem import ConvProblem
from tilewright.epilogues.store import EpilogueArguments, epilogue_arguments
from tilewright.primitives.matrices import Matrix, in_vectors, matrix
from tilewright.runtime.kernel import Kernel, Launch
from tilewright.runtime.tensors import Buffer, View, cdiv, contiguous_spec

NO = tl.constexpr(False)


class ConvCall(NamedTuple):
    """A problem, and stand-ins for its tensors. A program takes the inputs, scratch, and then the outputs."""

    problem: ConvProblem
    packing: Packing

    @property
    def packed(self) -> Buffer:
        return Buffer(self.problem.inputs, self.problem.dtype)

    @property
    def x(self) -> View:
        """The input as the product reads it."""
        problem, packing = self.problem, self.packing
        if not packing.copy_length:
            return problem.x
        shape = problem.batch, packing.copy_length, problem.options.groups * packing.in_channels
        spec = contiguous_spec(shape, problem.dtype, problem.device)
        return View(problem.inputs, spec, offset=packing.weight_bytes)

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
        """The launches that pack the weight and, if need be, copy the input."""
        launches = [self._pack_weight(pdl, interleaved, tf32)] if packs else []
        return [*launches, self._copy_input(groups, pdl)] if self.packing.copy_length else launches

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

    def _pack_weight(self, pdl: bool, interleaved: bool, tf32: bool) -> Launch:
        problem, packing = self.problem, self.packing
        inputs = Axis(problem.in_channels, packing.in_channels, NO)
        outputs = Axis(problem.out_channels, packing.out_channels, tl.constexpr(interleaved))
        outer, inner = (inputs, outputs) if problem.options.transposed else (outputs, inputs)
        taps = min(1 << (problem.taps - 1).bit_length(), 16)
        block = min(1 << (inner.padded - 1).bit_length(), 4096 // taps, 1024)
        weight = matrix(problem.weight)
        weight = _scalars(problem.weight) if problem.taps % weight.VECTOR.value else weight
        tensors = weight, problem.magnitude and _scalars(problem.magnitude), self.packed
        kernel = Kernel(conv_weights, num_warps=min(cdiv(taps * block, 512), 4), pdl=pdl)
        args = problem.options.groups * outer.padded, *tensors, outer, inner, problem.taps
        return kernel(
            *args,
            TAPS=taps,
            BLOCK=block,
            VECTOR=in_vectors(inner.padded, problem.dtype)[1].value,
            TF32=tf32,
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
