"""The SGLang plugin: with `TILEWRIGHT_SGLANG=1`, the prefill of KDA and Gated DeltaNet runs on Tilewright.

SGLang's list of kernels is closed, so Tilewright takes over the prefill of the one called "triton". Decode
stays SGLang's: it already works in place on the pool, and where it can it fuses the convolution and the norm.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright.integrations.hosts import announce
from tilewright.integrations.plugins import MEASURED_FASTER, Plugin, Seam
from tilewright.integrations.sglang import kernels
from tilewright.kda.common.workspace import SCRATCH_BUDGET
from tilewright.runtime.device import default_device, describe_device
from tilewright.runtime.log import logger

PLUGIN = Plugin(host="sglang", tested="1.0.1")

_LINEAR = "sglang.srt.layers.attention.linear"
BACKEND_FACTORY = Seam(
    "sglang.srt.layers.attention.attention_registry", "_create_linear_attention_backend", "runner fallback"
)
"""What is hooked. A hook imports its target's module, and `KDAAttnBackend`'s would initialise CUDA."""
WORKER_START = Seam("sglang.srt.managers.scheduler", "Scheduler.init_tp_model_worker", "self")
"""Where SGLang itself imports `CACHE_BUDGET`'s module, which is too heavy to import any sooner."""
CACHE_BUDGET = Seam(
    "sglang.srt.mem_cache.kv_cache_configurator",
    "KVCacheConfigurator._profile_available_bytes",
    "self pre_model_load_memory",
)
"""Returns the bytes that the cache may take. SGLang calls it before any layer has run."""
HOOKS = Seam("sglang.srt.plugins.hook_registry", "HookRegistry.register")
SETTINGS = Seam("sglang.srt.runtime_context", "get_exec", "")
SNAPSHOT_RULE = Seam(f"{_LINEAR}.gdn_backend", "use_track_state_snapshot", "kernel")
"""Says whether a Gated DeltaNet kernel is asked for snapshots, rather than for every chunk's state."""
_CONVOLUTION = (
    "x weight bias conv_states query_start_loc seq_lens_cpu cache_indices has_initial_state activation "
    "pad_slot_id validate_data block_table output_split_size"
)
_POOL = "self q k v g beta ssm_states cache_indices query_start_loc"
_TABLES = "chunk_indices chunk_offsets track_chunk_idx track_state"


class BackendSeams(NamedTuple):
    """How Tilewright enters one of SGLang's attention backends."""

    title: str
    extend: Seam
    """The prefill method of its "triton" kernel."""
    prefill: Callable[..., Any]
    convolutions: list[Seam]
    """Where its eager prefill and its prefill graphs look up the convolution."""


KDA = BackendSeams(
    title="KDA",
    extend=Seam(
        f"{_LINEAR}.kernels.kda_triton",
        "TritonKDAKernel.extend",
        f"{_POOL} A_log dt_bias lower_bound beta_is_raw return_intermediate_states {_TABLES}",
    ),
    prefill=kernels.kda_prefill,
    convolutions=[
        Seam(f"{_LINEAR}.{module}", "causal_conv1d_fn", _CONVOLUTION)
        for module in ("kda_backend", "kda_prefill_graph")
    ],
)
GDN = BackendSeams(
    title="Gated DeltaNet",
    extend=Seam(
        f"{_LINEAR}.kernels.gdn_triton",
        "TritonGDNKernel.extend",
        f"{_POOL} inplace_update use_qk_l2norm_in_kernel out output_indices {_TABLES}",
    ),
    prefill=kernels.gdn_prefill,
    convolutions=[
        Seam(f"{_LINEAR}.gdn_backend", "causal_conv1d_fn"),  # each platform has its own
        Seam(f"{_LINEAR}.gdn_backend", "causal_conv1d_fn_triton", _CONVOLUTION),
    ],
)
BACKENDS = {"KDAAttnBackend": KDA, "GDNAttnBackend": GDN}


def register() -> None:
    """The entry point. SGLang calls it early in each of its processes, most of which build no model."""
    if PLUGIN.is_on and PLUGIN.fits([HOOKS, BACKEND_FACTORY]):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(BACKEND_FACTORY.path, _plug_into, HookType.AFTER)
        # Only a scheduler sizes a cache, and it has imported its module by now.
        if WORKER_START.module in sys.modules and PLUGIN.fits([WORKER_START], part="cache sizing"):
            HookRegistry.register(WORKER_START.path, _reserve_scratch, HookType.BEFORE)


def _reserve_scratch(scheduler: Any) -> None:
    """Keeps the most scratch that a prefill can take out of the cache of a model with linear attention."""
    if not PLUGIN.fits([CACHE_BUDGET], part="cache sizing"):
        return
    stock = CACHE_BUDGET.resolve()

    def available_bytes(configurator: Any, pre_model_load_memory: float) -> int:
        budget: int = stock(configurator, pre_model_load_memory)
        runs = PLUGIN.is_forced or describe_device(default_device()).arch in MEASURED_FASTER
        if not runs or getattr(configurator, "mambaish_config", None) is None:
            return budget
        return max(budget - SCRATCH_BUDGET, budget // 2)

    CACHE_BUDGET.replace(available_bytes)


def _plug_into(backend: Any, *factory_arguments: Any) -> None:
    names = [x.__name__ for x in type(backend).__mro__]
    seams = next((BACKENDS[name] for name in names if name in BACKENDS), None)
    if seams is None:
        if "KDA" in names[0] or "GDN" in names[0]:
            PLUGIN.stand_down(f"Tilewright does not know the backend {names[0]}")
        return
    relied_on = [seams.extend, SETTINGS, *[SNAPSHOT_RULE] * (seams is GDN)]
    if not PLUGIN.may_replace(describe_device(default_device()).arch, relied_on):
        return
    try:
        kernel, chunk = backend.kernel_dispatcher.extend_kernel, backend.mamba_chunk_size
        batch_invariant = SETTINGS.resolve()().deterministic.enable_deterministic_inference
        head_dims = backend.state_pool.mamba_cache.temporal.shape[-2:] if seams is GDN else None
    except AttributeError as error:
        PLUGIN.stand_down(str(error))
        return
    if head_dims and not PLUGIN.may_run_gated_delta_net(*head_dims):
        return
    if f"{type(kernel).__name__}.extend" != seams.extend.name:
        logger.warning(
            "SGLang's %s prefill runs on %s; for Tilewright, pass --linear-attn-prefill-backend triton",
            seams.title,
            type(kernel).__name__,
        )
        return
    # The kernel object stays: it serves decode and verification too, its class is what lets SGLang capture
    # prefill graphs, and it declares `supports_track_state_snapshot`.
    kernel.extend = kernels.take_over(
        kernel.extend, seams.prefill, batch_invariant=batch_invariant, track_chunk=chunk
    )
    if seams is GDN:
        kernel.defers_prefill_gates = True
        stock_rule = SNAPSHOT_RULE.resolve()
        SNAPSHOT_RULE.replace(lambda asked: asked is kernel or stock_rule(asked))
    # SGLang's own convolution is as fast as Tilewright's.
    if PLUGIN.is_forced and PLUGIN.fits(seams.convolutions, part="convolution"):
        for seam in seams.convolutions:
            seam.replace(kernels.convolve)
    announce(
        f"SGLang's {seams.title} prefill runs on Tilewright; decode and speculation stay on SGLang's kernels"
    )
