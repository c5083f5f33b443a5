"""How each format divides a row of K elements into codes and into groups that share a scale."""

from dataclasses import dataclass, replace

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
    other_groups: tuple[int, ...] = ()
    """The sizes that a group may have instead."""

    def allows(self, k: int) -> bool:
        return self.group is None or k % self.group == 0

    def scales_per_row(self, k: int) -> int:
        return 1 if self.group is None else k // self.group

    def fitted(self, k: int, scales_per_row: int) -> "Format":
        """The format with the group size that a row's scales imply, if it has that one."""
        sizes = [size for size in self.other_groups if k and size * scales_per_row == k]
        return replace(self, group=sizes[0]) if sizes else self


FORMATS = {
    "mxfp4": Format(torch.uint8, (torch.uint8,), per_code=2, group=32),
    "int8": Format(torch.int8, FLOAT_SCALES, per_code=1, group=None),
    "int4": Format(torch.int32, FLOAT_SCALES, per_code=8, group=128, other_groups=(32, 64)),
}


def find_format(name: str, group_size: int | None = None) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, got {name!r}")
    format = FORMATS[name]
    if group_size is None or (type(group_size) is int and group_size == format.group):
        return format
    if type(group_size) is not int or group_size not in format.other_groups:
        raise ValueError(
            f"group_size must be one of {[*format.other_groups, format.group]} for {name}, got {group_size!r}"
        )
    return replace(format, group=group_size)


def check_tensor(name: str, x: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {list(dtypes)}, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, got shape []")
