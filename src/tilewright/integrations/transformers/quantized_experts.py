"""The module that takes the place of a transformers model's experts once they are quantised."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewright.integrations.transformers.experts import PROJECTIONS, biases_of, find_gating, weights_of
from tilewright.moe.api import moe
from tilewright.quant import QuantizedTensor, quantize
from tilewright.quant.formats import check_tensor, find_format


class QuantizedExperts(nn.Module):
    """Stores `_blocks` and `_scales` for each projection, which for MXFP4 is a gpt-oss checkpoint's layout.

    The blocks are the codes with an axis for the groups: [E, N, groups, codes in a group]. Only gpt-oss has
    `_proj` in those names, since transformers would split any other model's `gate_up_proj*` as it saves.
    """

    def __init__(self, stock: Any, format: str, group_size: int | None = None) -> None:
        """Quantises `stock`, and shares its biases. On the meta device, that gives a placeholder."""
        super().__init__()
        self.format, self.gating, self.num_experts = format, find_gating(stock), len(stock.down_proj)
        is_gpt_oss = stock.config.model_type == "gpt_oss"
        self.stems = [name if is_gpt_oss else name.removesuffix("_proj") for name in PROJECTIONS]
        for stem, weight in zip(self.stems, weights_of(stock), strict=True):
            quantized = quantize(weight, format, group_size=group_size)
            groups = quantized.scales.shape[-1]
            self.register_buffer(f"{stem}_blocks", quantized.codes.unflatten(-1, (groups, -1)))
            self.register_buffer(f"{stem}_scales", quantized.scales)
        self.gate_up_proj_bias, self.down_proj_bias = biases_of(stock)
        self.train(stock.training)

    @property
    def gate_up_proj(self) -> QuantizedTensor:
        return self._weight(self.stems[0])

    @property
    def down_proj(self) -> QuantizedTensor:
        return self._weight(self.stems[1])

    def _weight(self, stem: str) -> QuantizedTensor:
        blocks, scales = getattr(self, f"{stem}_blocks"), getattr(self, f"{stem}_scales")
        scales = scales.float() if scales.dtype == torch.float64 else scales  # as after `double()`
        return QuantizedTensor(self.format, blocks.flatten(-2), scales)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = self.gate_up_proj, self.down_proj
        return moe(hidden_states, *weights, top_k_index, top_k_weights, *biases_of(self), *self.gating)

    def extra_repr(self) -> str:
        return f"down_proj={list(self.down_proj.shape)}, format={self.format!r}"

    def check_entries(self, entries: dict[str, Tensor], prefix: str) -> None:
        """Refuses the dtypes that `copy_` would convert in silence."""
        layout = find_format(self.format)
        for stem in self.stems:
            for part, dtypes in (("blocks", (layout.codes_dtype,)), ("scales", layout.scales_dtypes)):
                if (key := f"{prefix}{stem}_{part}") in entries:
                    check_tensor(key, entries[key], dtypes)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self.check_entries(state_dict, prefix)
        for name, own in list(self.named_buffers()):
            stored = state_dict.get(prefix + name, own)
            if stored.shape == own.shape:
                setattr(self, name, own.to(stored.dtype))  # or float scales would be rounded
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
