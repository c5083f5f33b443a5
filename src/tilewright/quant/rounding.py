"""From floats to codes and scales, by rounding to nearest."""

import torch
from torch import Tensor

from tilewright.quant import bits
from tilewright.quant.blocks import blocks
from tilewright.quant.formats import check_tensor, find_format
from tilewright.quant.tensor import QuantizedTensor
from tilewright.runtime.tensors import FLOATS


def quantize(weight: Tensor, format: str, *, group_size: int | None = None) -> QuantizedTensor:
    """Quantises [..., K] along K, to "mxfp4", "int8" or "int4". No gradient flows through it.

    K must be a multiple of the elements that share a scale. That is 32 for "mxfp4", and `group_size` for
    "int4": 32, 64 or by default 128. The integer formats keep their scales in the weight's dtype, float32 at
    most. A group that holds NaN or an infinity becomes all NaN.
    """
    spec = find_format(format, group_size)
    check_tensor("weight", weight, FLOATS)
    *rows, k = weight.shape
    if not spec.allows(k):
        raise ValueError(
            f"weight must have shape [..., K] with K a multiple of {spec.group} for {format}, "
            f"got {list(weight.shape)}"
        )
    float_dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
    scales_dtype = torch.uint8 if format == "mxfp4" else float_dtype
    codes = weight.new_empty((*rows, k // spec.per_code), dtype=spec.codes_dtype)
    scales = weight.new_zeros((*rows, spec.scales_per_row(k)), dtype=scales_dtype)  # int8 has one at K = 0
    groups = weight.detach().unflatten(-1, (scales.shape[-1], spec.group or k))
    for block in () if weight.is_meta else blocks(weight.shape):
        codes[block], scales[block] = _encode(format, groups[block], scales_dtype)
    return QuantizedTensor(format, codes, scales, dtype=weight.dtype)


def _encode(format: str, groups: Tensor, scales_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if format == "mxfp4":
        nibbles, scales = _round_to_mxfp4(groups)
        codes = bits.pack_nibbles(nibbles, torch.uint8)
    elif format == "int4":
        integers, scales = _round_to_integers(groups, 7, scales_dtype)
        codes = bits.pack_nibbles(integers + bits.INT4_BIAS, torch.int32)
    else:
        codes, scales = _round_to_integers(groups, 127, scales_dtype)
    return codes.flatten(-2), scales.squeeze(-1)


def _round_to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The scale is 2^(floor(log2(amax)) - 2), as far as E8M0 reaches: amax lands in [4, 8)."""
    groups = groups.to(torch.promote_types(groups.dtype, torch.float32))
    amax = groups.abs().amax(-1, keepdim=True)
    floor_log2 = torch.frexp(amax.clamp(min=2.0**-125)).exponent - 1  # log2 rounds up just below 2^n
    biased = (floor_log2 - 2 + bits.E8M0_BIAS).clamp(max=bits.E8M0_NAN - 1)
    finite = amax.isfinite()
    inverse = bits.decode_e8m0(2 * bits.E8M0_BIAS - biased)
    nibbles = bits.encode_e2m1(torch.where(finite, groups * inverse, 0))
    return nibbles, torch.where(finite, biased, bits.E8M0_NAN).to(torch.uint8)


def _round_to_integers(groups: Tensor, limit: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Rounds to integers in [-limit, limit], against the scale amax / limit as `dtype` stores it."""
    # With over twice the inputs' bits, a quotient never rounds onto a tie.
    groups = groups.to(torch.float32 if dtype.itemsize == 2 else torch.float64)
    amax = groups.abs().amax(-1, keepdim=True).double()
    ceiling = torch.finfo(dtype).max / (limit + 1)  # so that no product overflows
    scales = _round_scales((amax / limit).clamp(max=ceiling), dtype)
    scales = torch.where(amax.isfinite(), scales, torch.nan).to(groups.dtype)
    integers = (groups / scales).nan_to_num(nan=0).round().clamp(-limit, limit)
    return integers.to(torch.int8), scales.to(dtype)


def _round_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds scales to values that `dtype` holds.

    Not by a cast, which torch.compile skips inside a fused kernel.

    Subnormals round up: they are so coarse that the nearest could clip the group, or be zero.
    """
    info = torch.finfo(dtype)
    normal = scales.clamp(min=info.tiny)
    spacing = normal / torch.frexp(normal).mantissa * (info.eps / 2)
    steps = scales / spacing
    return torch.where(scales < info.tiny, steps.ceil(), steps.round()) * spacing
