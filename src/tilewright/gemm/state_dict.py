"""Checks what a `QuantizedLinear` is about to load, since `copy_` would convert any tensor in silence."""

from typing import Any

import torch

from tilewright.quant import QuantizedTensor
from tilewright.quant.formats import check_tensor, find_format

FORMAT_VERSION = 1
"""The version of `QuantizedLinear`'s state dict."""
VERSION, CODES, SCALES = "format_version", "weight_codes", "weight_scales"


def check_entries(entries: dict[str, Any], prefix: str, format: str) -> None:
    """Checks each on its own too, since the codes and the scales may come from different shards."""
    layout = find_format(format)
    version, codes, scales = (entries.get(prefix + name) for name in (VERSION, CODES, SCALES))
    if version is not None and not version.is_meta and int(version) != FORMAT_VERSION:
        raise ValueError(f"{prefix}{VERSION} is {int(version)}, but this Tilewright reads {FORMAT_VERSION}")
    if codes is not None:
        check_tensor(prefix + CODES, codes, (layout.codes_dtype,))
    if scales is not None:
        check_tensor(prefix + SCALES, scales, layout.scales_dtypes)
    if codes is not None and scales is not None:
        try:
            QuantizedTensor(format, codes, scales)
        except ValueError as error:
            raise ValueError(f"{prefix}weight_{error}") from None  # the message starts with either's name


def translate_compressed_tensors(entries: dict[str, Any], prefix: str, format: str) -> None:
    """Renames compressed-tensors' entries in place, and refuses those that give the codes another meaning."""
    zero_points, groups = (entries.pop(prefix + name, None) for name in ("weight_zero_point", "weight_g_idx"))
    if zero_points is not None and (
        zero_points.dtype == torch.int32 or zero_points.any()
    ):  # those are packed
        raise ValueError(f"{prefix}weight_zero_point makes this weight asymmetric, but {format} is symmetric")
    if groups is not None and (groups.diff() < 0).any():
        raise ValueError(f"{prefix}weight_g_idx reorders this weight's groups, which {format} cannot")

    names = {"weight_packed": CODES, "weight_scale": SCALES}
    if getattr(entries.get(prefix + "weight"), "dtype", None) == torch.int8:
        names["weight"] = CODES
    for theirs, ours in names.items():
        if prefix + theirs in entries:
            entries[prefix + ours] = entries.pop(prefix + theirs)
            entries.setdefault(
                prefix + VERSION,
                torch.tensor(FORMAT_VERSION, dtype=torch.int32, device=entries[prefix + ours].device),
            )
    entries.pop(prefix + "weight_shape", None)  # the codes' shape is checked instead
