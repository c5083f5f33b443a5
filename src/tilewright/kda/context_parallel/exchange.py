"""`chunk_kda` across ranks, with one all-gather in the forward pass and one in the backward pass.

The loss is taken to be the sum of the ranks' losses. So the gradients of the final states, which every
rank returns, add up, and only the first rank has a gradient for the initial states.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.kda import op
from tilewright.kda.check import check_types
from tilewright.kda.context_parallel.maps import compose, find_linear, find_offset
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.kda.pytorch.launch import oriented
from tilewright.runtime.collectives import all_gather, check_group
from tilewright.runtime.compat import is_transformed
from tilewright.runtime.plain import is_distributed, refuse_unresolvable


def call(
    inputs: KdaInputs[Tensor], options: KdaOptions, backend: str, group: "dist.ProcessGroup"
) -> tuple[Tensor, Tensor | None]:
    check_group(group)
    for name in ("state_indices", "snapshot_offsets", "snapshot_states", "snapshot_indices", "out"):
        if getattr(inputs, name) is not None:
            raise ValueError(f"process_group does not go with {name}")
    if options.history_spacing:
        raise ValueError("process_group does not go with return_intermediate_states")
    check_types(inputs)
    refuse_unresolvable(KdaInputs._fields, inputs)
    if is_distributed(inputs.q) or is_transformed():
        raise NotImplementedError("process_group goes with neither DTensors nor torch.func and vmap")
    out, final_state = _AcrossRanks.apply(options, backend, group, *inputs)
    return out, final_state if options.output_final_state else None


class _AcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: KdaOptions, backend: str, group: "dist.ProcessGroup", *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        inputs, rank = KdaInputs(*tensors), dist.get_rank(group)
        problem = op.describe(inputs, options)
        if rank > 0:
            inputs = inputs._replace(initial_state=None, has_initial_state=None)
        own = find_linear(problem, inputs, options, backend), find_offset(problem, inputs, options, backend)
        linears, offsets = _gather(own, group)

        state = offsets[0]  # the first rank's includes the initial state
        if rank > 0:
            state = compose(state, linears[1:rank], offsets[1:rank])
            inputs = inputs._replace(initial_state=oriented(problem, state).contiguous())
        out = op.call(inputs, options._replace(output_final_state=False), backend, 0)[0]
        final_state = out.new_empty(0)
        if options.output_final_state:
            # A copy: if a result is also an intermediate, torch.compile 2.11 drops its gradient.
            final_state = oriented(problem, compose(offsets[0], linears[1:], offsets[1:]))
            final_state = final_state.clone(memory_format=torch.contiguous_format)
        ctx.save_for_backward(linears[rank + 1 :].clone(), *inputs)
        ctx.options, ctx.backend, ctx.group = options, backend, group
        return out, final_state

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        later_linears, *tensors = ctx.saved_tensors
        inputs, options, rank = KdaInputs(*tensors), ctx.options, dist.get_rank(ctx.group)
        problem = op.describe(inputs, options)
        if rank > 0:
            [d_offset] = op.differentiate(inputs, options, ctx.backend, d_out, None, state_only=True).values()
        else:
            d_offset = later_linears.new_zeros(problem.state_shape)  # no rank comes before this one
        own = [d_offset, d_final] if options.output_final_state else [d_offset]
        d_offsets, *d_finals = _gather(tuple(oriented(problem, x) for x in own), ctx.group)

        d_state = d_finals[0].sum(0) if d_finals else torch.zeros_like(d_offsets[0])
        d_state = compose(d_state, later_linears.mT.flip(0), d_offsets[rank + 1 :].flip(0))
        found = op.differentiate(inputs, options, ctx.backend, d_out, oriented(problem, d_state))
        if rank > 0:
            d_entering = found.pop("initial_state")
            if ctx.needs_input_grad[3 + KdaInputs._fields.index("initial_state")]:
                found["initial_state"] = torch.zeros_like(d_entering)
        return None, None, None, *[found.get(name) for name in KdaInputs._fields]


def _gather(matrices: tuple[Tensor, ...], group: "dist.ProcessGroup") -> tuple[Tensor, ...]:
    """Gathers every rank's matrices in one collective. Each result has a leading axis of ranks."""
    everyones = all_gather(torch.cat(matrices, dim=-1), group)
    return everyones.split([x.shape[-1] for x in matrices], dim=-1)
