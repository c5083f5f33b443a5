"""Runs a layer on a made-up prefill while vLLM profiles it.

vLLM's own profiling run has no batch, so its layers return at once. This one compiles every kernel that a
prefill can need, and puts the scratch into the peak from which vLLM sizes its cache.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.warm_up import warming_up

BLOCKS = 3
"""The blocks of the stand-in pools: the null block, and two more, since a pool of one has no pitch."""


def warm_up(
    layer: Any, metadata_class: Any, tensors: dict[str, Tensor], forward: Callable[..., None], sequences: int
) -> None:
    """Calls `forward(layer, batch, **tensors)` without a checkpoint and with one, on pools of its own."""
    from vllm.forward_context import get_forward_context, override_forward_context
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata

    out, stand_in = tensors["core_attn_out"], copy.copy(layer)
    pools = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    stand_in.kv_cache = tuple(out.new_zeros(BLOCKS, *shape, dtype=dtype) for shape, dtype in pools)
    batches = [_one_prompt(metadata_class, out.shape[-3], sequences, out.device)]
    if layer.cache_config.enable_prefix_caching and layer.get_cache_checkpoint_alignment():
        none = out.new_zeros(sequences, dtype=torch.int32)
        batches.append(dataclasses.replace(batches[0], checkpoint=MambaPrefillCheckpointMetadata(none, none)))
    for batch in batches:
        context = dataclasses.replace(get_forward_context(), attn_metadata={layer.prefix: batch})
        with warming_up(), override_forward_context(context):
            forward(stand_in, batch, **tensors)


def _one_prompt(metadata_class: Any, tokens: int, sequences: int, device: torch.device) -> Any:
    """A batch whose first sequence has all the tokens. The others are padding, but scratch counts them."""
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    starts = torch.tensor([0] + [tokens] * sequences, dtype=torch.int32, device="cpu")
    nums_dict, batch_ptr, token_chunk_offset_ptr = compute_causal_conv1d_metadata(starts, device=device)
    blocks = torch.tensor([1] + [0] * (sequences - 1), dtype=torch.int32, device=device)
    resumes, starts = torch.zeros(sequences, dtype=torch.bool, device=device), starts.to(device)
    return metadata_class(
        num_prefills=1,
        num_prefill_tokens=tokens,
        num_decodes=0,
        num_decode_tokens=0,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=tokens,
        has_initial_state=resumes,
        non_spec_query_start_loc=starts,
        non_spec_state_indices_tensor=blocks,
        prefill_has_initial_state=resumes,
        prefill_query_start_loc=starts,
        prefill_state_indices=blocks,
        nums_dict=nums_dict,
        batch_ptr=batch_ptr,
        token_chunk_offset_ptr=token_chunk_offset_ptr,
    )
