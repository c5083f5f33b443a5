"""The chunked recurrence. Tensors are [chunks, heads, tokens, channels], already activated.

A gate for each head has one channel, which is broadcast.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class ChunkOperands(NamedTuple):
    """The operands with which a chunk meets the state in four matrix products; see `step`."""

    q: torch.Tensor
    k: torch.Tensor
    w: torch.Tensor
    u: torch.Tensor
    qk: torch.Tensor
    decay: torch.Tensor


def prepare(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor
) -> ChunkOperands:
    """Builds the decayed products by joining neighbouring blocks of 1, 2, 4, ... tokens.

    A pair of tokens meets at the border between the two blocks that join them, so no exponent is ever
    positive, and log decays are only ever added.
    """
    chunk = q.shape[-2]
    qk = torch.diag_embed((q * k).sum(-1))
    kk = torch.zeros_like(qk)
    # The log decay from its block's start through a token, and from there to the block's end.
    since, until = g.clone(), torch.zeros_like(g)
    size = 1
    while size < chunk:
        (_, q_late), (k_early, k_late) = halves(q, size), halves(k, size)
        (since_early, since_late), (until_early, _) = halves(since, size), halves(until, size)
        earlier, onward = (k_early * fade(until_early)).mT, fade(since_late)
        corners(qk, size).copy_((q_late * onward) @ earlier)
        corners(kk, size).copy_((k_late * onward) @ earlier)
        until_early += since_late[..., -1:, :]
        since_late += since_early[..., -1:, :]
        size *= 2

    solve = torch.linalg.solve_triangular(
        kk * beta[..., None], torch.diag_embed(beta), upper=False, unitriangular=True
    )
    solve, onward = flush(solve), fade(since)
    return ChunkOperands(
        q * onward, k * fade(until), flush(solve @ (k * onward)), solve @ v, qk, onward[..., -1, :]
    )


def step(state: torch.Tensor, chunk: ChunkOperands) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns one chunk's output, and the state [heads, K, V] after it."""
    written = torch.baddbmm(chunk.u, chunk.w, state, alpha=-1)
    out = torch.baddbmm(chunk.qk @ written, chunk.q, state)
    return out, (state * chunk.decay[..., None]).baddbmm_(chunk.k.mT, written)


def halves(x: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the first and of the second block in each pair of blocks."""
    pairs = x.unflatten(-2, (-1, 2, size))
    return pairs.select(-3, 0), pairs.select(-3, 1)


def corners(square: torch.Tensor, size: int) -> torch.Tensor:
    """A view of the entries whose row is in the second block of a pair, and whose column is in the first."""
    late_rows = halves(square, size)[1].unflatten(-1, (-1, 2, size)).select(-2, 0)
    return late_rows.diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def fade(log_decay: torch.Tensor) -> torch.Tensor:
    """`exp`, but 0 below epsilon squared. Two such factors make no subnormal, which CPUs are slow with."""
    if log_decay.requires_grad:
        log_decay = log_decay.clone()  # autograd keeps it, and `prepare` goes on adding to the original
    return F.hardshrink(log_decay.clamp_min(-80).exp_(), torch.finfo(log_decay.dtype).eps ** 2)


def flush(x: torch.Tensor) -> torch.Tensor:
    """Zeroes what is nearly subnormal. Not under autograd, where an exact zero still has a gradient."""
    limits = torch.finfo(x.dtype)
    return x if x.requires_grad else F.hardshrink(x, limits.tiny / limits.eps)
