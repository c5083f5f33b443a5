"""Sends each batch of one layer to Tilewright's core or to the layer's own, after warming both up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.integrations.hosts import announce
from tilewright.integrations.vllm import qwen
from tilewright.integrations.vllm.layers import PLUGIN, LayerSeams
from tilewright.integrations.vllm.warm_up import warm_up
from tilewright.kda.problem import SNAPSHOT_STEP
from tilewright.runtime.log import logger


def serve(layer: Any, seams: LayerSeams) -> None:
    """Enters a layer that has just been built."""
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture
    from vllm.config import get_current_vllm_config

    kind, title = ("gdn", "Gated DeltaNet") if seams.per_head else ("kda", "KDA")
    if (backend := getattr(layer, f"{kind}_prefill_backend", "triton")) != "triton":
        announce(
            f"vLLM's {title} prefill does not run on Tilewright, since --{kind}-prefill-backend is {backend}"
        )
        return
    name = seams.entry.name.rpartition(".")[2]
    stock = getattr(type(layer), name)
    core = seams.core if stock is seams.entry.resolve() else None  # a subclass may have its own
    served = ServedLayer(layer=layer, seams=seams, config=get_current_vllm_config(), stock=stock, core=core)
    setattr(layer, name, eager_break_during_capture(served.forward))
    if layer.get_cache_checkpoint_alignment():
        layer.get_cache_checkpoint_alignment = lambda: SNAPSHOT_STEP
    if seams.per_head:
        qwen.profile_the_core(layer)


@dataclass(kw_only=True)
class ServedLayer:
    layer: Any
    seams: LayerSeams
    config: Any
    """The engine's `VllmConfig`."""
    stock: Callable[..., None]
    core: Callable[..., None] | None
    is_warm: bool = False

    def forward(self, *args: Tensor, **tensors: Tensor) -> None:
        from vllm.forward_context import get_forward_context

        if not self.is_warm:
            self._warm_up(args, tensors)
        batches = get_forward_context().attn_metadata
        batch = batches.get(self.layer.prefix) if isinstance(batches, dict) else None
        if self.core and batch and batch.num_prefills and not batch.num_spec_decodes:
            self.core(self.layer, batch, *args, **tensors)
        else:
            self.stock(self.layer, *args, **tensors)

    def _warm_up(self, args: tuple[Tensor, ...], tensors: dict[str, Tensor]) -> None:
        """A layer's first call is vLLM's profiling run: the most tokens, before the cache is sized."""
        self.is_warm = True
        names = (self.seams.entry.parameters or "").split()[1:]
        tensors = dict(zip(names, args, strict=False)) | tensors
        run = functools.partial(warm_up, self.layer, self.seams.metadata.resolve(), tensors)
        if self.core is not None:
            try:
                run(self.core, sequences=self.config.scheduler_config.max_num_seqs)
                announce(f"the core of {type(self.layer).__name__}'s prefill runs on Tilewright")
            except (AttributeError, ImportError, KeyError, TypeError) as error:
                PLUGIN.stand_down(f"{type(self.layer).__name__} has changed ({error!r})", part="core")
                self.core = None
        if self.seams.per_head:  # its own would compile the delta rule for calls that may never come
            self.layer._prefill_kernels_warmed_up = True
        if self.core is None or self.config.speculative_config:
            try:
                # One sequence, or the states that vLLM gathers would be taken out of its cache for good.
                run(lambda layer, _, **tensors: self.stock(layer, **tensors), sequences=1)
            except Exception:  # vLLM's own code ran on a batch that vLLM did not build
                logger.warning("Tilewright's warm-up failed, so a first request may stall", exc_info=True)
