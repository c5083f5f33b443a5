"""`moe` as a `torch.library` op."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.epilogues.op import define_op
from tilewright.moe import dispatch, reference
from tilewright.moe.check import check_tensors, out_dtype
from tilewright.moe.problem import MoeInputs, MoeOptions


def _allocate(tensors: Sequence[Any], options: MoeOptions) -> list[Tensor]:
    tokens, hidden, _ = check_tensors(MoeInputs._make(tensors), options)
    return [tensors[0].new_empty(tokens, hidden, dtype=out_dtype(tensors[0].dtype, options))]


call = define_op("moe", MoeInputs._fields, MoeOptions, dispatch.run, _allocate, reference.moe)
