"""Finds the documents of a packed batch, once for each call of a model, and tells all of its layers.

Tilewright's layers take boundaries as `cu_seq_lens_q`. Attention layers learn of documents in ways of their
own, so a batch is only run packed where they keep its documents apart too. Any other packed batch is refused.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.runtime.compat import assert_on_device, assume
from tilewright.runtime.modes import is_capturing

POSITIONAL = ("input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "use_cache")
LEAK = "this batch is packed, and its documents would leak into each other: "
BLOCKED = -1e3
"""An additive mask hides a token with any value below this."""

Call = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class DocumentFinder:
    """A decoder's forward pre-hook."""

    obstacle: str | None = None
    """Why the model can take no packed batch at all."""
    reads_boundaries: bool = False
    """Whether its attention finds documents by `cu_seq_lens_q` alone, rather than by positions or a mask."""

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: Call) -> tuple[tuple[()], Call] | None:
        call = dict(zip(POSITIONAL, args, strict=False)) | kwargs
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if tokens is None or tokens.ndim < 2:
            return None  # the model says what is wrong
        shape, cu_seqlens = (tokens.shape[0], tokens.shape[1]), stated_boundaries(call)
        if cu_seqlens is not None:
            if obstacle := self._find_obstacle(decoder, call, shape[0]):
                raise ValueError(LEAK + obstacle)
            cu_seqlens = cu_seqlens.to(tokens.device)
            call["position_ids"] = _restart_positions(call.get("position_ids"), cu_seqlens, shape)
        elif (starts := _implied_starts(call, shape)) is None:
            return None
        elif obstacle := self._find_obstacle(decoder, call, shape[0]):
            _refuse_any(starts, LEAK + obstacle)
            return None
        elif is_capturing(starts.device):
            _refuse_any(starts, LEAK + "in a CUDA graph it needs cu_seq_lens_q")
            return None
        else:
            cu_seqlens = _boundaries_of(starts)
            if not torch.compiler.is_compiling() and len(cu_seqlens) == shape[0] + 1:
                return None
            if _lacks_text_row(call.get("position_ids")):
                call["position_ids"] = _restart_positions(call["position_ids"], cu_seqlens, shape)
        return (), call | {"cu_seq_lens_q": cu_seqlens}

    def _find_obstacle(self, decoder: Any, call: Call, batch: int) -> str | None:
        """Says why the model's layers would not all keep this call's documents apart."""
        mask, cache = call.get("attention_mask"), call.get("cache", call.get("past_key_values"))
        if self.obstacle:
            return self.obstacle
        if self.reads_boundaries and (batch > 1 or mask is not None):
            return "this model needs them in one row, and no attention_mask"
        if _split_mask(mask)[1] is not None:
            resumes = cache is not None and len(cache.layers) > 0 and cache.has_previous_state()
            return "it cannot continue from a cache" if resumes else None
        if mask is not None:
            return "pass no attention_mask, or a 4-D one that keeps them apart"
        use_cache = decoder.config.use_cache if call.get("use_cache") is None else call["use_cache"]
        checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        return "it needs use_cache=False" if cache is not None or (use_cache and not checkpoints) else None


def stated_boundaries(call: Call) -> Tensor | None:
    """The boundaries that a call's keywords give, in the batch's rows laid end to end."""
    for name in ("cu_seq_lens_q", "cu_seqlens"):
        if call.get(name) is not None:
            return call[name]
    return None if call.get("seq_idx") is None else _boundaries_of(call["seq_idx"].diff() != 0)


def _split_mask(mask: Any) -> tuple[Tensor | None, Any]:
    """Returns the mask of real tokens, [B, T], and the attention's prepared mask. Either can be None."""
    if isinstance(mask, dict):
        return mask.get("linear_attention"), mask.get("full_attention")
    return (mask, None) if isinstance(mask, Tensor) and mask.ndim == 2 else (None, mask)


def _implied_starts(call: Call, shape: tuple[int, int]) -> Tensor | None:
    """Marks the tokens after a row's first that start a document, [B, T - 1], if the call can tell.

    Such a token cannot attend to the one before it. Without a mask that shows so, its position is no higher.
    """
    (batch, tokens), positions = shape, call.get("position_ids")
    real, prepared = _split_mask(call.get("attention_mask"))
    if tokens < 2:
        return None
    if isinstance(prepared, Tensor) and prepared.ndim == 4 and prepared.shape[2:] == (tokens, tokens):
        previous = prepared[:, 0].diagonal(-1, 1, 2)
        starts = previous < BLOCKED if previous.is_floating_point() else previous == 0
    elif positions is None or positions.ndim < 2:
        return None
    elif _lacks_text_row(positions):  # these also fall within an image, but never all to 0
        starts = (positions[:, :, 1:] == 0).all(0)
    else:
        starts = (positions if positions.ndim == 2 else positions[0]).diff() < 1
    if real is not None:  # padding starts nothing
        real = real[:, -tokens:].bool()
        starts = starts & real[:, 1:] & real[:, :-1]
    return starts.expand(batch, -1)


def _lacks_text_row(positions: Tensor | None) -> bool:
    """Qwen3.5's positions can be [4, B, T]: the text's, and three for images. [3, B, T] has only those."""
    return positions is not None and positions.ndim == 3 and positions.shape[0] == 3


def _boundaries_of(starts: Tensor) -> Tensor:
    """Waits for the device, since the number of documents is the result's size."""
    marks = F.pad(F.pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True)
    boundaries = marks.nonzero().flatten().int()
    assume(boundaries.shape[0] >= 2)
    return boundaries


def _restart_positions(positions: Tensor | None, cu_seqlens: Tensor, shape: tuple[int, int]) -> Tensor:
    """Makes each document's positions start from 0, which is how attention finds it."""
    if positions is not None and positions.ndim == 3:
        text = _restart_positions(None, cu_seqlens, shape)
        return torch.cat([text[None], positions[-3:].expand(3, *shape)])
    (batch, tokens), boundaries = shape, cu_seqlens.long()
    token = torch.arange(batch * tokens, device=boundaries.device)
    first = F.pad(boundaries, (1, 0))[torch.searchsorted(boundaries, token, right=True)]
    if batch > 1:
        message = "cu_seq_lens_q must count through the batch's rows laid end to end, and start each of them"
        _refuse_any((first != token)[::tokens] | (token[::tokens] >= boundaries[-1]), message)
    flat = token if positions is None else positions.expand(shape).flatten()
    return (flat - flat[first]).view(shape)


def _refuse_any(faults: Tensor, message: str) -> None:
    if torch.compiler.is_compiling() or is_capturing(faults.device):
        assert_on_device(~faults.any(), message)
    elif faults.any():
        raise ValueError(message)
