"""The frozen description of one KDA call, and the tensors that go with it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch

from tilewright.runtime.tensors import T, TensorSpec

NORM_EPSILON = 1e-6
"""The fused L2 norm is `x / sqrt(sum(x^2) + NORM_EPSILON)`."""
SNAPSHOT_STEP = 16
"""Snapshots lie a multiple of this many tokens into their sequence."""


class Gate(enum.IntEnum):
    READY = 0
    """`g` is the log decay."""
    SOFTPLUS = 1
    """`-exp(A_log) * softplus(g + dt_bias)`"""
    BOUNDED = 2
    """`lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`"""


class KdaInputs(NamedTuple, Generic[T]):
    """A call's tensors, or their specs."""

    q: T
    k: T
    v: T
    g: T
    beta: T
    A_log: T | None = None
    dt_bias: T | None = None
    initial_state: T | None = None
    cu_seqlens: T | None = None
    state_indices: T | None = None
    has_initial_state: T | None = None
    snapshot_offsets: T | None = None
    snapshot_states: T | None = None
    snapshot_indices: T | None = None
    out: T | None = None


class KdaOptions(NamedTuple):
    """The arguments, other than tensors, that change a call's results."""

    scale: float | None = None
    output_final_state: bool = False
    use_qk_l2norm_in_kernel: bool = False
    use_gate_in_kernel: bool = False
    lower_bound: float | None = None
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    history_spacing: int = 0
    """Tokens between intermediate states, or 0 if none are wanted."""
    recurrent: bool = False
    """Whether the call is `fused_recurrent_kda`."""
    batch_invariant: bool = False


class Outputs(NamedTuple, Generic[T]):
    """Contiguous buffers that a backend fills. It writes a pool and snapshots where `KdaInputs` has them."""

    out: T
    final_state: T | None
    history: T | None
    """The state that enters every `history_spacing`-th token of each sequence, [entries, HV, ...]."""
    first_entries: T | None
    """[N], and only read: where each sequence starts in `history`."""


Runner = Callable[[KdaInputs[torch.Tensor], tuple[Any, ...]], None]
"""Takes the inputs, and the fields of `Outputs` as a plain tuple, which is quicker to build."""


@dataclass(frozen=True)
class KdaProblem:
    specs: KdaInputs[TensorSpec]
    batch: int
    tokens: int
    sequences: int
    heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    scale: float
    normalize: bool
    gate: Gate
    lower_bound: float
    beta_ceiling: int
    """Beta is `beta_ceiling * sigmoid(beta)`, or ready if this is 0."""
    state_v_first: bool
    output_final_state: bool
    history_spacing: int
    history_entries: int
    recurrent: bool
    batch_invariant: bool

    @property
    def device(self) -> torch.device:
        return self.specs.q.device

    @property
    def per_head(self) -> bool:
        """Whether one gate serves all of a head's channels, as in Gated DeltaNet."""
        return len(self.specs.g.shape) == 3

    @property
    def pooled(self) -> bool:
        return self.specs.state_indices is not None

    @property
    def may_overshoot(self) -> bool:
        """Whether `beta |k|^2` can pass 1. Then a repeated key flips the state's sign, and errors last."""
        return not (self.normalize and self.beta_ceiling == 1)

    @property
    def out_dtype(self) -> torch.dtype:
        """FLA's two functions differ. A float32 `out` keeps what 16 bits could not hold."""
        usual, given = self.specs.v.dtype if self.recurrent else self.specs.q.dtype, self.specs.out
        return torch.float32 if usual.itemsize == 2 and given and given.dtype == torch.float32 else usual

    @property
    def packed(self) -> bool:
        return self.specs.cu_seqlens is not None

    @property
    def dtypes(self) -> set[torch.dtype]:
        """The dtypes of q, k and v, which decide the precision of the arithmetic."""
        return {self.specs.q.dtype, self.specs.k.dtype, self.specs.v.dtype}

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if torch.float64 in self.dtypes else torch.float32

    @property
    def out_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.tokens, self.value_heads, self.value_dim

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        matrix = (self.value_dim, self.key_dim) if self.state_v_first else (self.key_dim, self.value_dim)
        return self.sequences, self.value_heads, *matrix
