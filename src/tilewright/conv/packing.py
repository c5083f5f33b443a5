"""The forms in which the kernels take their operands, and the scratch that holds them.

PyTorch keeps a weight's taps innermost, where no tensor core can use them. So a call packs the weight as
[taps, groups, its first axis, its second axis], which takes a few microseconds and cannot go stale. TF32
products need the input channels innermost, so for those a transposed convolution's two axes are swapped. The
input is read where it is if it is channels-last, and is otherwise copied so. Both are padded with zeros.
"""

from dataclasses import dataclass

from tilewright.conv.problem import ConvProblem
from tilewright.runtime.tensors import SCRATCH_ALIGNMENT, round_up


@dataclass(frozen=True)
class Packing:
    in_channels: int
    out_channels: int
    """The input and output channels are those of one group, padded."""
    copy_length: int
    """The length of the input's copy, or 0 if there is none."""
    inputs_first: bool
    """Whether the packed matrices are [input channels, output channels]."""
    scales_offset: int
    """The packed weight starts the scratch buffer. Weight norm's scales may follow it, in float32."""
    copy_offset: int
    size: int


def choose_block_k(problem: ConvProblem, largest: int) -> int:
    """The input channels in one step of a product: as many as need no padding."""
    choices = [size for size in (64, 32, 16) if size <= largest and problem.in_channels % size == 0]
    return choices[0] if choices else min(16 if problem.in_channels < 16 else 32, largest)


def make_packing(
    problem: ConvProblem, in_multiple: int, out_multiple: int, in_place: bool, period: int = 1
) -> Packing:
    """`in_place`: whether the kernel can read the input as it is. A copy has whole `period`s of time."""
    channels = round_up(problem.in_channels, in_multiple), round_up(problem.out_channels, out_multiple)
    row_bytes = problem.options.groups * channels[0] * problem.dtype.itemsize
    scales = round_up(problem.taps * channels[1] * row_bytes, SCRATCH_ALIGNMENT)
    copy = scales + round_up(4 * problem.weight.spec.shape[0], SCRATCH_ALIGNMENT)
    length = 0 if in_place and channels[0] == problem.in_channels else round_up(problem.length, period)
    return Packing(
        in_channels=channels[0],
        out_channels=channels[1],
        copy_length=length,
        inputs_first=problem.options.transposed and not (problem.tf32 and problem.in_channels > 1),
        scales_offset=scales,
        copy_offset=copy,
        size=copy + round_up(problem.batch * length * row_bytes, SCRATCH_ALIGNMENT),
    )
