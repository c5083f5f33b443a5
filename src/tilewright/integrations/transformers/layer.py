"""A layer's `forward`: projections, the short convolution, the delta rule, the gated norm, and a projection.

It calls every projection as a module, so adapters, hooks, quantisation and FSDP see what they saw before. The
forget gate and the norm are fused away, unless one has a hook or has been replaced. Then it too is called.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations.transformers import cache as caches
from tilewright.integrations.transformers.models import MODELS, HeadShapes, Model
from tilewright.integrations.transformers.packing import stated_boundaries
from tilewright.integrations.transformers.projections import Projected, in_turn
from tilewright.kda import op as kda
from tilewright.kda.problem import KdaInputs, KdaOptions
from tilewright.norms.api import ACTIVATIONS, rms_norm_gated
from tilewright.runtime.compat import is_unhooked
from tilewright.short_conv import op as short_conv
from tilewright.short_conv.problem import ShortConvInputs, ShortConvOptions


def forward(
    layer: Any,
    hidden_states: Tensor,
    cache_params: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor:
    """Older releases of transformers pass the cache as `cache_params`."""
    model, cache, x = MODELS[layer._tilewright_model], cache_params if cache is None else cache, hidden_states
    if attention_mask is not None:
        x = (x * attention_mask[:, :, None]).to(x.dtype)
    conv = layer.conv1d
    if (offloader := conv.__dict__.get("_hf_hook")) is not None:  # the convolution is never called
        offloader.pre_forward(conv)
    filters = ShortConvInputs(conv.weight, conv.bias, None, stated_boundaries(kwargs))
    attended, gate = _attend(layer, model, x, filters, cache)
    if offloader is not None:
        offloader.post_forward(conv, ())

    norm = getattr(layer, model.norm_child)
    gate = in_turn(layer, model.gate_projections, x) if gate is None else gate
    if type(norm).__name__ == model.norm and is_unhooked(norm) and norm.activation in ACTIVATIONS:
        normed = rms_norm_gated(attended, gate, norm.weight, None, norm.activation, eps=norm.variance_epsilon)
    else:
        normed = norm(attended, gate.reshape(attended.shape))
    return getattr(layer, model.output_projection)(normed.flatten(2))


def _attend(
    layer: Any, model: Model, hidden: Tensor, filters: ShortConvInputs[Tensor], cache: Any
) -> tuple[Tensor, Tensor | None]:
    """Returns the delta rule's output, [B, T, HV, V], and any output gate. It brings the cache up to date."""
    x, heads, index = model.project(layer, hidden), model.head_shapes(layer), layer.layer_idx
    (batch, tokens, _), cu_seqlens, held = x.beta.shape, filters.cu_seqlens, caches.held_by(cache, index)
    if cu_seqlens is not None and held is not None:
        raise ValueError("a packed batch cannot continue from a cache")
    if held is not None and tokens == 1 and not (held.record_past or torch.is_grad_enabled()):
        return _decode_in_place(x, filters, heads, held), x.output_gate
    recorded = None
    if caches.is_recording(cache, index):
        recorded = torch.cat([part for group in x.parts for part in group], dim=-1).mT
    if cu_seqlens is not None:
        cu_seqlens, x = cu_seqlens.to(x.beta.device), _in_one_row(x)

    conv_state, state = caches.read_states(held, filters.weight.shape[-1])
    filters = ShortConvInputs(filters.weight, filters.bias, conv_state, cu_seqlens)
    q, k, v, conv_state = _convolve(x.parts, filters, heads, cache is not None)
    x = x._replace(parts=())  # frees them
    inputs = KdaInputs(q, k, v, x.g, x.beta, x.A_log, x.dt_bias, state, cu_seqlens)
    options = x.options._replace(
        output_final_state=cache is not None, recurrent=tokens == 1 and held is not None
    )
    out, states = _run_keeping_states(inputs, options, min(caches.states_to_keep(cache, index), tokens))
    if cache is not None:
        caches.write_states(cache, index, conv_state, recorded, states, cu_seqlens, (batch, tokens))
    return out.view(batch, tokens, *heads[1]), x.output_gate


def _in_one_row(x: Projected) -> Projected:
    parts = [[part.flatten(0, 1)[None] for part in group] for group in x.parts]
    return x._replace(parts=parts, g=x.g.flatten(0, 1)[None], beta=x.beta.flatten(0, 1)[None])


def _convolve(
    groups: Sequence[Sequence[Tensor]], filters: ShortConvInputs[Tensor], heads: HeadShapes, keep_state: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns q, k and v by heads, and the final state. Each group of parts takes one launch."""
    options = ShortConvOptions(silu=True, output_final_state=keep_state)
    if len(groups) == 1:
        outputs, state = short_conv.call(groups[0], filters, options, "auto")
    else:
        calls, first = [], 0
        for group in groups:
            channels = slice(first, first := first + len(group) * group[0].shape[2])
            calls.append(short_conv.call(group, _filters_of(filters, channels), options, "auto"))
        outputs, states = [y for group, _ in calls for y in group], [y for _, y in calls if y is not None]
        state = torch.cat(states, dim=1) if states else None
    (keys, values), rows = heads, outputs[0].shape[:2]
    q, k, v = outputs if len(outputs) == 3 else outputs[0].split([h * d for h, d in (keys, keys, values)], 2)
    return q.view(*rows, *keys), k.view(*rows, *keys), v.view(*rows, *values), state


def _filters_of(filters: ShortConvInputs[Tensor], channels: slice) -> ShortConvInputs[Tensor]:
    weight, bias, state, *indices = filters
    bias, state = None if bias is None else bias[channels], None if state is None else state[:, channels]
    return ShortConvInputs(weight[channels], bias, state, *indices)


def _decode_in_place(x: Projected, filters: ShortConvInputs[Tensor], heads: HeadShapes, held: Any) -> Tensor:
    """Takes one step, with launches that treat the cache's states as pools."""
    slots = caches.every_slot(x.beta.shape[0], x.beta.device)
    filters = ShortConvInputs(filters.weight, filters.bias, held.conv_states[0], None, slots)
    q, k, v, _ = _convolve(x.parts, filters, heads, False)
    inputs = KdaInputs(q, k, v, x.g, x.beta, x.A_log, x.dt_bias, held.recurrent_states[0], None, slots)
    caches.count_tokens(held, 1)
    return kda.call(inputs, x.options._replace(recurrent=True), "auto", 0)[0]


def _run_keeping_states(
    inputs: KdaInputs[Tensor], options: KdaOptions, keep: int
) -> tuple[Tensor, list[Any]]:
    """Returns the output, and the final state after the `keep` earlier ones that speculation may need."""
    if not keep:
        out, state, _ = kda.call(inputs, options, "auto", 0)
        return out, [state]
    if inputs.cu_seqlens is not None:
        raise ValueError("a packed batch does not go with a cache that records its past")
    tokens, outputs, states = inputs.q.shape[1], [], [inputs.initial_state]
    for start, end in itertools.pairwise(sorted({0, *range(tokens - keep, tokens + 1)})):
        rows = {name: getattr(inputs, name)[:, start:end] for name in ("q", "k", "v", "g", "beta")}
        step = inputs._replace(**rows, initial_state=states[-1])
        out, state, _ = kda.call(step, options._replace(recurrent=end - start == 1), "auto", 0)
        outputs.append(out)
        states.append(state)
    return torch.cat(outputs, dim=1), states[1:]
