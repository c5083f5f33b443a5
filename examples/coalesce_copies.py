"""Finds an asynchronous copy that fetches each sector twice, and mends it in two ways.

Run it on an NVIDIA GPU, Ampere or later: python examples/coalesce_copies.py
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

import tilewright as tw

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # Triton 3.6

SHARED = gl.SwizzledSharedLayout(vec=8, per_phase=2, max_phase=8, order=[1, 0])
"""It keeps only 8 bytes together."""
HABITUAL = gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])
"""It gives each thread 16."""


@gluon.jit
def upcast(x, y, LAYOUT: gl.constexpr, SHARED: gl.constexpr):
    rows = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    offsets = rows[:, None] * 64 + gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))[None, :]
    tile = gl.allocate_shared_memory(gl.int8, [64, 64], SHARED)
    async_load(tile, x + offsets)
    async_copy.commit_group()
    async_copy.wait_group(0)
    gl.store(y + offsets, tile.load(LAYOUT).to(gl.bfloat16))


def main():
    x = torch.randint(-128, 128, (1024, 64), dtype=torch.int8, device="cuda")
    for name, kernel, layout in (
        ("as written", upcast, HABITUAL),
        ("coalesce_copies", tw.compiler.coalesce_copies(upcast), HABITUAL),
        ("copy_layout", upcast, tw.compiler.copy_layout([64, 64], gl.int8, SHARED, num_warps=4)),
    ):
        y = torch.empty_like(x, dtype=torch.bfloat16)
        compiled = kernel[(len(x) // 64,)](x, y, layout, SHARED, num_warps=4)
        assert torch.equal(y, x.bfloat16())
        print(f"{name:16}", *tw.compiler.audit_copies(compiled))


if __name__ == "__main__":
    main()
