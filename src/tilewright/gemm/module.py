"""`tw.QuantizedLinear`: a drop-in for `nn.Linear`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tilewright.gemm.api import linear
from tilewright.gemm.state_dict import (
    FORMAT_VERSION,
    SCALES,
    VERSION,
    check_entries,
    translate_compressed_tensors,
)
from tilewright.quant import QuantizedTensor, quantize
from tilewright.quant.formats import find_format


def is_conv1d_of_transformers(layer: object) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return any(x.__name__ == "Conv1D" for x in type(layer).__mro__) and hasattr(layer, "nf")


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a quantised weight, which starts as zeros: use `from_linear`, or load a state dict.

    The state dict holds `weight_codes` and `weight_scales` in the format's standard layout, `bias`, and
    `format_version`. `dtype` is that of the bias, and of an integer format's scales.
    """

    weight_codes: Tensor
    weight_scales: Tensor
    format_version: Tensor
    _dtype: torch.dtype | None = None
    """The dtype that the weight of an `nn.Linear` in its place would have."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: str = "mxfp4",
        group_size: int | None = None,
    ) -> None:
        super().__init__()
        layout = find_format(format, group_size)
        if not layout.allows(in_features):
            raise ValueError(
                f"in_features must be a multiple of {layout.group} for {format}, got {in_features}"
            )
        self.in_features, self.out_features, self.format = in_features, out_features, format
        codes = torch.zeros(
            out_features, in_features // layout.per_code, dtype=layout.codes_dtype, device=device
        )
        self._dtype = dtype or torch.get_default_dtype()
        scales_dtype = self._dtype if self._dtype in layout.scales_dtypes else layout.scales_dtypes[-1]
        self.register_buffer("weight_codes", codes)
        self.register_buffer(
            "weight_scales",
            codes.new_zeros(out_features, layout.scales_per_row(in_features), dtype=scales_dtype),
        )
        self.register_buffer("format_version", codes.new_full((), FORMAT_VERSION, dtype=torch.int32))
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None

    @classmethod
    def from_linear(
        cls, layer: nn.Module, format: str = "mxfp4", *, group_size: int | None = None
    ) -> "QuantizedLinear":
        """Takes an `nn.Linear`, or transformers' `Conv1D`, whose weight is transposed. Leaves it as it is."""
        is_transposed = is_conv1d_of_transformers(layer)
        if not (isinstance(layer, nn.Linear) or is_transposed):
            raise TypeError(f"layer must be a torch.nn.Linear, got {type(layer).__name__}")
        weight: Any = layer.weight
        bias: Any = layer.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        quantized = quantize(weight.T if is_transposed else weight, format, group_size=group_size)
        return cls.from_weight(quantized, bias).train(layer.training)

    @classmethod
    def from_weight(cls, weight: QuantizedTensor, bias: Tensor | None = None) -> "QuantizedLinear":
        """Shares their memory, if they are contiguous. A bias that is a frozen parameter stays frozen."""
        if not isinstance(weight, QuantizedTensor) or weight.ndim != 2:
            raise TypeError(f"weight must be a QuantizedTensor of shape [N, K], got {weight!r}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape [N] = [{weight.shape[0]}], got {list(bias.shape)}")
        module = cls(
            weight.shape[1],
            weight.shape[0],
            False,
            "meta",
            format=weight.format,
            group_size=weight.group_size,
        )
        module.weight_codes, module.weight_scales = weight.codes.contiguous(), weight.scales.contiguous()
        module.format_version = weight.codes.new_full((), FORMAT_VERSION, dtype=torch.int32)
        module._dtype = weight.dtype if bias is None else bias.dtype
        if bias is not None:
            module.bias = nn.Parameter(
                bias.contiguous(), bias.requires_grad or not isinstance(bias, nn.Parameter)
            )
        return module

    @property
    def weight(self) -> QuantizedTensor:
        return QuantizedTensor(self.format, self.weight_codes, self.weight_scales, dtype=self._dtype)

    def forward(self, x: Tensor, epilogue: Any = None) -> Any:
        return linear(x, self.weight, self.bias, epilogue=epilogue)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `half()`, `to()` and the like, but keeps the scales out of float64, which no format has."""
        self._dtype = fn(self.weight_codes.new_empty(0, dtype=self._dtype or self.weight.dtype)).dtype
        super()._apply(fn, recurse)
        if self.weight_scales.dtype == torch.float64:
            self.weight_scales = self.weight_scales.float()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # after `to_empty`, the buffer holds anything
            destination[prefix + VERSION] = torch.full_like(self.format_version, FORMAT_VERSION)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        translate_compressed_tensors(state_dict, prefix, self.format)
        check_entries(state_dict, prefix, self.format)
        scales = state_dict.get(prefix + SCALES)
        if scales is not None and scales.shape == self.weight_scales.shape:
            self.weight_scales = self.weight_scales.to(scales.dtype)  # or they would be rounded
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
