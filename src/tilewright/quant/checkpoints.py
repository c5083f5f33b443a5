"""MXFP4 as checkpoints store it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.quant import bits
from tilewright.quant.formats import check_tensor
from tilewright.quant.tensor import QuantizedTensor
from tilewright.runtime.tensors import cdiv

LAYOUTS = ("standard", "gguf")
BLOCK_BYTES = 16
GGUF_BLOCK_BYTES = 1 + BLOCK_BYTES


def from_mxfp4(blocks: Any, scales: Any = None, *, layout: str = "standard") -> QuantizedTensor:
    """Wraps MXFP4 data, without a copy if it is in the standard layout.

    Args:
        blocks: uint8, int8 or float4_e2m1fn_x2, [..., N, K/2] or [..., N, K/32, 16]. A NumPy array is copied.
        scales: uint8 or float8_e8m0fnu, [..., N, K/32]. Those of a matrix may be swizzled, as torchao's are.
        layout: "standard" if byte j of a block holds elements 2j and 2j + 1; "gguf" if it holds j and
            j + 16. With "gguf" and no `scales`, `blocks` is the file's own [..., N, K/32 * 17].
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, got {layout!r}")
    blocks, scales = _from_array(blocks), _from_array(scales)
    check_tensor("blocks", blocks, (torch.uint8, torch.int8, torch.float4_e2m1fn_x2))
    blocks = blocks.detach().view(torch.uint8)
    if scales is None:
        if layout != "gguf":
            raise TypeError('scales must be a torch.Tensor unless layout is "gguf", got None')
        blocks, scales = _split_gguf(blocks)
    check_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu))
    scales = _unswizzled(scales.detach().view(torch.uint8), blocks.shape)

    # Only the scales tell the forms apart: [A, B, 16] alone could have K = 32 or K = 32 B.
    *rows, count = scales.shape
    flat, blocked = [*rows, count * BLOCK_BYTES], [*rows, count, BLOCK_BYTES]
    if list(blocks.shape) not in (flat, blocked):
        raise ValueError(
            f"blocks must have shape [..., N, K/2] = {flat} or [..., N, K/32, 16] = {blocked} "
            f"to go with scales of shape {list(scales.shape)}, got {list(blocks.shape)}"
        )
    if layout == "gguf":
        halves = blocks.reshape(blocked)
        blocks = bits.pack_nibbles(torch.cat([halves & 15, halves >> 4], dim=-1), torch.uint8)
    return QuantizedTensor("mxfp4", blocks.reshape(flat), scales)


def _from_array(x: Any) -> Any:
    """Copies, since a file's arrays are mapped read-only."""
    return torch.tensor(x) if hasattr(x, "__array_interface__") else x


def _unswizzled(scales: Tensor, blocks_shape: Sequence[int]) -> Tensor:
    """Scales in the standard layout, if they are in the tiles that NVIDIA's block-scaled products read.

    A tile has 128 rows of 4 scales, and is stored as 32 rows of 16. No standard layout has their shape.
    """
    if len(blocks_shape) != 2 or not all(blocks_shape):
        return scales
    rows, count = blocks_shape[0], blocks_shape[1] // BLOCK_BYTES
    down, across = cdiv(rows, 128), cdiv(count, 4)
    if scales.shape != (32 * down, 16 * across):
        return scales
    tiles = scales.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(128 * down, 4 * across)[:rows, :count].contiguous()


def _split_gguf(raw: Tensor) -> tuple[Tensor, Tensor]:
    """A block is its scale, then its 16 bytes of elements."""
    if raw.shape[-1] % GGUF_BLOCK_BYTES != 0:
        raise ValueError(f"without scales, blocks must have shape [..., N, K/32 * 17], got {list(raw.shape)}")
    if raw.ndim > 2 and raw.shape[-1] == GGUF_BLOCK_BYTES:
        raise ValueError(
            f"blocks of shape {list(raw.shape)} is ambiguous: for [..., N, K/32, 17] pass "
            "blocks.flatten(-2), and for K = 32 pass blocks[..., 1:] with the scales blocks[..., :1]"
        )
    raw = raw.unflatten(-1, (-1, GGUF_BLOCK_BYTES))
    return raw[..., 1:], raw[..., 0].contiguous()
