"""Removes the masks that a launch does not need, and says why the others stay.

Run it on any GPU: python examples/unmask.py
"""

import torch
import triton
import triton.language as tl

import tilewright as tw

TILE = 64


@tw.compiler.unmask
@triton.jit
def transpose(x, y, rows, columns, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(x + row * columns + column, inside)
    tl.store(y + column * rows + row, tile, inside)


def main():
    for rows, columns in ((1024, 512), (1000, 512)):
        x = torch.randn(rows, columns, device="cuda")
        y = x.new_empty(columns, rows)
        transpose[triton.cdiv(rows, TILE), triton.cdiv(columns, TILE)](x, y, rows, columns, TILE)
        assert torch.equal(y, x.T)
        print(f"{rows} x {columns}:\n{transpose.report()}")


if __name__ == "__main__":
    main()
