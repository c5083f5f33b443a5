"""Reads and fills transformers' cache as a stock layer does, so that either can continue from it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.runtime.modes import is_capturing

_slots: dict[tuple[int, torch.device], Tensor] = {}
"""Each batch's indices. They are never freed, since a CUDA graph may read them."""


def held_by(cache: Any, index: int) -> Any:
    """The cache's entry for a layer, or None unless it holds earlier tokens."""
    return cache.layers[index] if cache is not None and cache.has_previous_state(index) else None


def is_recording(cache: Any, index: int) -> bool:
    """Whether the cache keeps all of the convolution's inputs, so that speculation can roll it back."""
    return cache is not None and index < len(cache.layers) and cache.layers[index].record_past


def states_to_keep(cache: Any, index: int) -> int:
    """How many tokens' recurrent states such a cache wants besides."""
    return getattr(cache.layers[index], "recurrent_states_to_keep", 0) if is_recording(cache, index) else 0


def read_states(held: Any, taps: int) -> tuple[Tensor | None, Tensor | None]:
    """Returns the convolution's state and the delta rule's. A backward pass gets copies, which are safe."""
    if held is None:
        return None, None
    conv_state, state = held.conv_states[0], held.recurrent_states[0]
    if held.record_past:
        conv_state = F.pad(conv_state, (taps - conv_state.shape[2], 0))
    return (conv_state.clone(), state.clone()) if torch.is_grad_enabled() else (conv_state, state)


def write_states(
    cache: Any,
    index: int,
    conv_state: Any,
    recorded: Tensor | None,
    states: list[Tensor],
    cu_seqlens: Tensor | None,
    shape: tuple[int, int],
) -> None:
    """Stores the final states. Each row of a packed batch of this shape gets those of its last document."""
    (batch, tokens), taps = shape, conv_state.shape[2]
    if cu_seqlens is not None:
        ends = (torch.arange(1, batch + 1, device=cu_seqlens.device) * tokens).minimum(cu_seqlens[-1])
        last = (torch.searchsorted(cu_seqlens.long(), ends) - 1).clamp_min(0)
        conv_state, states = conv_state[last], [states[0][last]]
    cache.update_conv_state(conv_state if recorded is None else recorded, index, conv_kernel_size=taps)
    if recorded is None:
        count_tokens(cache.layers[index], tokens - taps)  # it has counted the state's columns as tokens
    cache.update_recurrent_state(states if len(states) > 1 else states[0].float(), index)


def count_tokens(entry: Any, tokens: int) -> None:
    """Newer releases count the tokens that a layer has seen."""
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(tokens)


def every_slot(batch: int, device: torch.device) -> Tensor:
    """The indices from 0 to `batch`. To make them anew would add a launch to each layer of each step."""
    if torch.compiler.is_compiling() or ((batch, device) not in _slots and is_capturing(device)):
        return torch.arange(batch, device=device)
    if (batch, device) not in _slots:
        _slots[batch, device] = torch.tensor(range(batch), device=device)  # it waits, so any stream may read
    return _slots[batch, device]
