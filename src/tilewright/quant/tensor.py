"""A quantised tensor: codes and scales that are known to fit each other."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilewright.quant import bits
from tilewright.quant.blocks import blocks
from tilewright.quant.formats import FORMATS, check_tensor, find_format
from tilewright.runtime.compat import pytree
from tilewright.runtime.tensors import FLOATS


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A constant of shape [..., N, K], quantised along K. It holds the tensors given, with any strides.

    format   codes                scales
    "mxfp4"  uint8 [..., N, K/2]  uint8 [..., N, K/32]   E2M1, even k in the low nibble; E8M0
    "int8"   int8  [..., N, K]    float [..., N, 1]
    "int4"   int32 [..., N, K/8]  float [..., N, K/G]    value + 8, the first k in the lowest nibble

    G is 32, 64 or 128, and the shapes say which.

    `dtype` is that of the weight that it stands for, for code that asks a layer's weight. No result
    depends on it. By default it is the scales', or bfloat16 for MXFP4.
    """

    format: str
    codes: Tensor
    scales: Tensor
    dtype: Any = field(default=None, kw_only=True)
    _is_hf_initialized = True
    """transformers initialises any weight without this mark when it loads a model."""

    def __post_init__(self) -> None:
        spec, codes, scales = find_format(self.format), self.codes, self.scales
        check_tensor("codes", codes, (spec.codes_dtype,))
        check_tensor("scales", scales, spec.scales_dtypes)
        *rows, width = codes.shape
        k = width * spec.per_code
        spec = spec.fitted(k, scales.shape[-1])
        others = f" (or {' or '.join(map(str, spec.other_groups))}, with more scales)" * bool(
            spec.other_groups
        )
        if not spec.allows(k):
            raise ValueError(
                f"codes must hold a K that is a multiple of {spec.group} for {self.format}{others}, "
                f"got shape {list(codes.shape)}, which holds K = {k}"
            )
        expected = (*rows, spec.scales_per_row(k))
        if scales.shape != expected:
            axis = f"K/{spec.group}" if spec.group else "1"
            raise ValueError(
                f"scales must have shape [..., N, {axis}] = {list(expected)}, got {list(scales.shape)}"
            )
        if scales.device != codes.device:
            raise ValueError(f"scales must be on the codes' device, {codes.device}, got {scales.device}")
        if scales.requires_grad:
            raise ValueError("scales must not require a gradient, since they get none; pass scales.detach()")
        if self.dtype is None:
            object.__setattr__(self, "dtype", scales.dtype if scales.dtype in FLOATS else torch.bfloat16)

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        """PyTorch's functions refuse it, and fast paths that would read a layer's weight call the layer."""
        return NotImplemented

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Checks what was loaded from a file, since the kernels trust these shapes."""
        vars(self).update(state)
        self.__post_init__()

    @property
    def shape(self) -> torch.Size:
        *rows, width = self.codes.shape
        return torch.Size((*rows, width * FORMATS[self.format].per_code))

    @property
    def group_size(self) -> int | None:
        """The elements that share a scale, or None for a whole row."""
        return FORMATS[self.format].fitted(self.shape[-1], self.scales.shape[-1]).group

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Multiplies elements by their scales: exactly if `dtype` allows, and otherwise rounded once."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {list(FLOATS)}, got {dtype}")
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        for block in blocks(out.shape):
            out[block] = _decode(self.format, self.codes[block], self.scales[block], dtype)
        return out

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, got {device!r}; for a dtype, use dequantize")
        return QuantizedTensor(self.format, self.codes.to(device), self.scales.to(device), dtype=self.dtype)

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Indexes as a tensor does, on every axis but K. Integers and slices give views."""
        items = index if isinstance(index, tuple) else (index,)
        named = sum(item is not None and item is not ... for item in items)
        reaches_k = named >= self.ndim or any(item is ... for item in items[:-1])
        if reaches_k and not (isinstance(items[-1], slice) and items[-1] == slice(None)):
            raise IndexError(f"index must leave the last axis of {list(self.shape)} whole, got {index!r}")
        return QuantizedTensor(self.format, self.codes[items], self.scales[items], dtype=self.dtype)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def _decode(format: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Decodes to a type from which one cast gives the correctly rounded `dtype`."""
    if format == "mxfp4":
        elements, factors = bits.decode_e2m1(bits.unpack_nibbles(codes)), bits.decode_e8m0(scales)
    elif format == "int4":
        elements, factors = bits.unpack_nibbles(codes) - bits.INT4_BIAS, scales
    else:
        elements, factors = codes, scales
    # A product fits float32's 24 bits unless the scale alone fills them.
    rounds_twice = scales.dtype == torch.float32 and dtype.itemsize == 2
    wide = torch.float64 if rounds_twice or dtype == torch.float64 else torch.float32
    groups = elements.to(wide).unflatten(-1, (scales.shape[-1], -1))
    values = (groups * factors.to(wide).unsqueeze(-1)).flatten(-2)
    return bits.round_to_odd(values) if rounds_twice else values


def _unflatten(leaves: Iterable[Any], format: str) -> QuantizedTensor:
    codes, scales = leaves
    if isinstance(codes, Tensor) and isinstance(scales, Tensor):
        return QuantizedTensor(format, codes, scales)
    # PyTorch also builds trees of stand-ins, such as shapes or None, which no check would pass.
    tree = object.__new__(QuantizedTensor)
    vars(tree).update(format=format, codes=codes, scales=scales)
    return tree


pytree.register_pytree_node(
    QuantizedTensor,
    lambda w: ([w.codes, w.scales], w.format),
    _unflatten,
    serialized_type_name="tilewright.QuantizedTensor",
    flatten_with_keys_fn=lambda w: (
        [(pytree.GetAttrKey("codes"), w.codes), (pytree.GetAttrKey("scales"), w.scales)],
        w.format,
    ),
)
torch.serialization.add_safe_globals([QuantizedTensor])  # for `torch.load`
