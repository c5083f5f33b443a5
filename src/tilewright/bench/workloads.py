"""The KDA and Gated DeltaNet workloads that Tilewright is measured on.

Inputs are raw, as a model hands them over: q and k before their norm, the gate and beta as logits.
The gates are synthetic, drawn to match the models' published ranges.
"""

import itertools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.kda.reference import recurrent_kda
from tilewright.kda.trial import FUSED
from tilewright.runtime.accuracy import relative_error

DIM = 128

SHAPES: dict[str, tuple[int, list[int]]] = {
    "h32_1x2048": (32, [2048]),
    "h32_1x8192": (32, [8192]),
    "h32_1x32768": (32, [32768]),
    "h32_8x1024": (32, [1024] * 8),
    "h96_1x8192": (96, [8192]),
    "h96_ragged": (96, [1300, 547, 2048, 963, 271, 3063]),
    "h96_8x1024": (96, [1024] * 8),
    "h12_1x8192": (12, [8192]),
}
"""Heads, and the lengths of the packed sequences."""

SERVED_SHAPES: dict[str, tuple[int, list[int]]] = {
    "h16_mixed": (16, [1] * 128 + [4000]),
    "h12_mixed": (12, [1] * 64 + [8000]),
    "h4_mixed": (4, [1] * 15 + [16000]),
    "h32_64x128": (32, [128] * 64),
}
"""A server's batches: one prompt beside many decodes, on one rank's heads, and many short prompts."""
SNAPSHOT_SPACING = 64

GDN_SHAPES: dict[str, tuple[int, int, list[int]]] = {
    "h32_1x2048": (16, 32, [2048]),
    "h32_1x8192": (16, 32, [8192]),
    "h32_1x32768": (16, 32, [32768]),
    "h32_8x1024": (16, 32, [1024] * 8),
    "h48_1x8192": (16, 48, [8192]),
    "h64_1x8192": (16, 64, [8192]),
    "h64_8x1024": (16, 64, [1024] * 8),
    "h64_ragged": (16, 64, [1300, 547, 2048, 963, 271, 3063]),
    "h8_1x8192": (2, 8, [8192]),
}
"""Gated DeltaNet's heads of q and k, its value heads, and the lengths."""

GATES = {
    "softplus": "unbounded, with Kimi-Linear's exp(A_log) of 0.22 to 201",
    "bounded_slow": "bounded at -5, with decay rates of 1e-4 to 1 a token",
    "bounded_fast": "bounded at -5, every channel forgetting within a few tokens",
}


def shape_named(name: str) -> tuple[int, list[int]]:
    """The heads and lengths of a listed shape, or of one that is spelled out, such as `h12_64x1+1x8000`."""
    heads, runs = _parse(name)
    return heads, [length for count, length in runs for _ in range(count)]


def least_bytes(name: str) -> int:
    """A lower bound on the memory that a shape's workload and its float64 reference take together."""
    heads, runs = _parse(name)
    return heads * DIM * sum(count * (56 * length + 16 * DIM) for count, length in runs)


def _parse(name: str) -> tuple[int, list[tuple[int, int]]]:
    """Returns the heads, and each run of equal sequences as their count and their length."""
    if listed := (SHAPES | SERVED_SHAPES).get(name):
        return listed[0], [(1, length) for length in listed[1]]
    run = r"([1-9]\d*)x([1-9]\d*)"
    if not (match := re.fullmatch(rf"h([1-9]\d*)_{run}(\+{run})*", name)):
        examples = "h96_ragged, a mix such as h12_64x1+1x8000,"
        raise ValueError(f"a shape is {examples} or h<heads>_<sequences>x<tokens>, got {name!r}")
    return int(match[1]), [(int(count), int(length)) for count, length in re.findall(run, name)]


@dataclass(frozen=True)
class Workload:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor
    lower_bound: float | None
    initial_state: torch.Tensor
    """[N, H, V, K]"""
    cu_seqlens: torch.Tensor

    @property
    def per_head(self) -> bool:
        """Whether the gate is Gated DeltaNet's."""
        return self.g.ndim == 3

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `chunk_kda` or `chunk_gated_delta_rule`. The reference takes them too."""
        return {
            name: x for name, x in vars(self).items() if name != "lower_bound" or not self.per_head
        } | FUSED

    def floor_bytes(self) -> int:
        """The bytes moved if each input is read once and each output is written once."""
        once, twice = (self.q, self.k, self.g, self.beta), (self.v, self.initial_state)
        return sum(x.nbytes for x in (*once, *twice, *twice))

    def solve(self) -> tuple[torch.Tensor, torch.Tensor]:
        return recurrent_kda(**self.arguments())

    def snapshot_offsets(self) -> torch.Tensor:
        """Where a prefix cache wants each sequence's state, which is at the last boundary before its end."""
        return (self.cu_seqlens.diff() - 1) // SNAPSHOT_SPACING * SNAPSHOT_SPACING

    def solve_snapshots(self) -> torch.Tensor:
        offsets = self.snapshot_offsets()
        ends = (self.cu_seqlens[:-1] + offsets).repeat_interleave(self.cu_seqlens.diff())
        kept = torch.arange(len(ends), device=ends.device) < ends
        rows = {name: getattr(self, name)[:, kept] for name in ("q", "k", "v", "g", "beta")}
        return replace(self, **rows, cu_seqlens=F.pad(offsets.cumsum(0), (1, 0))).solve()[1]


def errors(got: tuple[torch.Tensor, ...], want: tuple[torch.Tensor, ...]) -> dict[str, float]:
    """The worst head's relative error, of the output, of the final state, and of any snapshots."""
    found = {"output": relative_error(got[0], want[0], 2), "state": relative_error(got[1], want[1], 1)}
    return found | {"snapshot": relative_error(got[2], want[2], 1)} if len(got) > 2 else found


def make_workload(
    heads: int,
    lengths: list[int],
    gate: str,
    device: torch.device | str,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    dims: tuple[int, int] = (DIM, DIM),
) -> Workload:
    """`dims` is K and V."""
    generator = torch.Generator(device).manual_seed(seed)
    key_dim, value_dim = dims

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def log_uniform(low: float, high: float) -> torch.Tensor:
        return low * (high / low) ** torch.rand(heads, key_dim, generator=generator, device=device)

    rows = (1, sum(lengths), heads)
    q, k, v = (F.silu(normal(*rows, dim)).to(dtype) for dim in (key_dim, key_dim, value_dim))
    g, lower_bound = normal(*rows, key_dim), None
    if gate == "softplus":
        g *= 2
        A_log = normal(heads).clamp(-2.3, 3) * 1.1 + 1.0
        A_log[-1], A_log[0] = math.log(0.22), math.log(201)
        dt_bias = log_uniform(1e-3, 1e-1).expm1().log() + 3 * normal(heads, key_dim)
    elif gate == "bounded_slow":
        A_log, dt_bias, lower_bound = 0.1 * normal(heads), (log_uniform(1e-4, 1) / 5).logit(), -5.0
    elif gate == "bounded_fast":
        A_log, dt_bias, lower_bound = 0.3 * normal(heads), 0.1 * normal(heads, key_dim), -5.0
    else:
        raise ValueError(f"gate must be one of {list(GATES)}, got {gate!r}")
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    initial_state = 0.1 * normal(len(lengths), heads, value_dim, key_dim)
    beta = normal(*rows).to(dtype)
    return Workload(q, k, v, g.to(dtype), beta, A_log, dt_bias, lower_bound, initial_state, cu_seqlens)


def make_gdn_workload(
    heads: int,
    value_heads: int,
    lengths: list[int],
    device: torch.device | str,
    dims: tuple[int, int] = (DIM, DIM),
) -> Workload:
    """Its rates are Qwen3-Next's, up to 16. The slowest head keeps a token for some ten thousand more."""
    w = make_workload(value_heads, lengths, "softplus", device, dims=dims)
    q, k = (x[:, :, :heads].contiguous() for x in (w.q, w.k))
    rates = torch.linspace(0.01, 16, value_heads, device=device)
    return replace(w, q=q, k=k, g=w.g[..., 0] / 2, A_log=rates.log(), dt_bias=torch.full_like(rates, -5))
