"""KDA on `DTensor`s. Heads are independent, and so are the rows of a batch: each rank runs its own."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.kda.dispatch import Results
from tilewright.kda.problem import KdaInputs

BATCH, HEADS = 0, 2
"""The axes of q over which a mesh may shard it."""
AXES: dict[str, dict[int, int]] = {
    **{name: {BATCH: 0, HEADS: 2} for name in ("q", "k", "v", "g", "beta", "out")},
    **{name: {HEADS: 0} for name in ("A_log", "dt_bias")},
    **{name: {BATCH: 0, HEADS: 1} for name in ("initial_state", "snapshot_states")},
    **{name: {BATCH: 0} for name in ("state_indices", "has_initial_state", "snapshot_offsets")},
    **{name: {} for name in ("cu_seqlens", "snapshot_indices")},
}
"""For each argument, its own axis for each of those. Along any other, every rank needs all of it."""


def run(call: Callable[[KdaInputs[Tensor]], Results], inputs: KdaInputs[Any]) -> Results:
    """Gives `call` this rank's share of each input, as q is sharded. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, axes = inputs.q.device_mesh, _sharded_axes(inputs)
    written = ("out", "snapshot_states", *["initial_state"] * (inputs.state_indices is not None))

    def placements(name: str, otherwise: Any = None) -> tuple[Any, ...]:
        others = [Replicate() if axis is None or otherwise is None else otherwise for axis in axes]
        return tuple(
            Shard(AXES[name][x]) if x in AXES[name] else y for x, y in zip(axes, others, strict=True)
        )

    def local(name: str, x: Any) -> Tensor:
        if name in written and getattr(x, "placements", None) != placements(name):
            raise TypeError(f"{name} is written, so it must be a DTensor placed as {placements(name)}")
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        if x.device_mesh != mesh:
            raise TypeError(f"{name} must be on q's mesh, {mesh}, got {x.device_mesh}")
        if name in ("A_log", "dt_bias") and x.ndim > 1:
            x = x.flatten()  # models store them with axes of size 1
        # Where ranks share an argument but not their rows, each has only a part of its gradient.
        return x.redistribute(mesh, placements(name)).to_local(grad_placements=placements(name, Partial()))

    named = inputs._asdict().items()
    out, final, _ = call(KdaInputs._make(None if x is None else local(name, x) for name, x in named))
    final = None if final is None else DTensor.from_local(final, mesh, placements("initial_state"))
    return DTensor.from_local(out, mesh, placements("out")) if inputs.out is None else inputs.out, final, None


def _sharded_axes(inputs: KdaInputs[Any]) -> list[int | None]:
    """The axis of q that each axis of the mesh divides, or None where q is replicated."""
    q = inputs.q
    axes = [x.dim if x.is_shard() else None for x in q.placements]
    is_dense = all(x is None for x in (inputs.cu_seqlens, inputs.state_indices, inputs.snapshot_indices))
    allowed = (BATCH, HEADS) if is_dense else (HEADS,)
    if any(not (x.is_replicate() or axis in allowed) for x, axis in zip(q.placements, axes, strict=True)):
        raise TypeError(
            "q must be sharded over heads, or over a batch that is neither packed nor pooled, "
            f"got {q.placements}. To split tokens, pass local tensors and a process_group"
        )
    for axis in allowed:
        ranks = math.prod(size for size, x in zip(q.device_mesh.shape, axes, strict=True) if x == axis)
        if q.shape[axis] % ranks:
            raise ValueError(
                f"axis {axis} of q, of size {q.shape[axis]}, must divide evenly among {ranks} ranks"
            )
    return axes
