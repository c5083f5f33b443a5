"""How each format divides a row of K elements into codes and into groups that share a scale."""

from dataclasses import dataclass

import torch

FLOAT_SCALES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Format:
    codes_dtype: torch.dtype
    scales_dtypes: tuple[torch.dtype, ...]
    per_code: int
    """Elements in one code, the first in the lowest bits."""
    group: int | None
    """Consecutive elements that share a scale; None for a whole row."""

    def allows(self, k: int) -> bool:
        return self.group is None or k % self.group == 0

    def scales_per_row(self, k: int) -> int:
        return 1 if self.group is None else k // self.group


FORMATS = {
    "mxfp4": Format(torch.uint8, (torch.uint8,), per_code=2, group=32),
    "int8": Format(torch.int8, FLOAT_SCALES, per_code=1, group=None),
    "int4": Format(torch.int32, FLOAT_SCALES, per_code=8, group=128),
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, got {name!r}")
    return FORMATS[name]


def check_tensor(name: str, x: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got shape []")
