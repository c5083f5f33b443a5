"""Tilewright and its peers behind one interface: a workload in, a call that returns output and state out.

Whatever a peer needs converted or allocated once is left out of its call.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.bench.workloads import DIM, Workload
from tilewright.kda.api import chunk_kda
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule
from tilewright.kda.reference import log_decay

Call = Callable[[], tuple[Any, ...]]

VLLM_LIBRARY = "TILEWRIGHT_BENCH_VLLM_FLASHKDA"
"""Names the file `_flashkda_C.abi3.so` from vLLM's wheel, to time it without installing vLLM."""


class UnsupportedWorkload(Exception):
    """The peer does not claim to take this workload."""


@dataclass(frozen=True)
class Peer:
    bind: Callable[[Workload], Call]
    installed: Callable[[], bool]
    stalls: bool = False
    """Whether its host code leaves the GPU idle between kernels, so that it is timed by their sum."""


def tilewright(w: Workload, backend: str = "auto") -> Call:
    prefill = chunk_gated_delta_rule if w.per_head else chunk_kda
    return functools.partial(prefill, **w.arguments(), output_final_state=True, backend=backend)


def fla(w: Workload) -> Call:
    os.environ.setdefault("FLA_FLASH_KDA", "0")  # keeps FLA on its own kernels
    from fla.ops.kda import chunk_kda as fla_chunk_kda

    arguments = w.arguments() | {"dt_bias": w.dt_bias.flatten(), "cu_seqlens_cpu": w.cu_seqlens.cpu()}
    return lambda: fla_chunk_kda(**arguments, output_final_state=True, safe_gate=w.lower_bound is not None)


def fla_gdn(w: Workload) -> Call:
    os.environ.setdefault("FLA_FLASH_QLA", "0")  # keeps FLA on its own kernels
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule as prefill

    arguments = w.arguments() | {"cu_seqlens_cpu": w.cu_seqlens.cpu()}
    return lambda: prefill(**arguments, output_final_state=True)


def flashinfer(w: Workload, split: bool) -> Call:
    """FlashInfer fuses no norm or activation, so it is handed their results."""
    if w.q.shape[3] != DIM or w.v.shape[3] != DIM:
        raise UnsupportedWorkload(f"takes heads of {DIM} channels only")
    from flashinfer.gdn_prefill import chunk_gated_delta_rule as prefill

    q, k = (F.normalize(x[0].float(), dim=-1).to(x.dtype) for x in (w.q, w.k))
    alpha = log_decay(w.g.float(), w.A_log, w.dt_bias, None)[0].exp()
    options = {"g": alpha, "beta": w.beta[0].float().sigmoid(), "initial_state": w.initial_state}
    sequences = {"cu_seqlens": w.cu_seqlens, "max_seqlen": int(w.cu_seqlens.diff().max())}

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        out, final = prefill(q, k, w.v[0], **options, **sequences, output_final_state=True, use_cp=split)
        return out[None], final

    return call


def flashkda(w: Workload) -> Call:
    tokens, gate = (w.q, w.k, w.v, w.g, w.beta), _bounded_gate(w)
    import flash_kda

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        out, final = torch.empty_like(w.v), torch.empty_like(w.initial_state)
        flash_kda.fwd(*tokens, DIM**-0.5, out, *gate, w.initial_state, final, w.cu_seqlens)
        return out, final

    return call


def flashkda_vllm(w: Workload) -> Call:
    tokens, gate = (w.q, w.k, w.v, w.g, w.beta), _bounded_gate(w)
    torch.ops.load_library(str(_vllm_library()))
    ops, cu_seqlens = torch.ops._flashkda_C, w.cu_seqlens.int()
    size = ops.get_workspace_size(*w.beta.shape[1:], len(w.initial_state))
    workspace = w.q.new_empty(size, dtype=torch.uint8)

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        out, final = torch.empty_like(w.v), torch.empty_like(w.initial_state)
        ops.fwd(*tokens, DIM**-0.5, out, workspace, *gate, cu_seqlens, w.initial_state, final)
        return out, final

    return call


def cudnn(w: Workload) -> Call:
    """cuDNN reads float32 gates, and has no fused softplus."""
    from cudnn.linear_attention import kimi_delta_attention

    options: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
    options["initial_state"], g = w.initial_state, w.g.float()
    if w.lower_bound is None:
        g = log_decay(g, w.A_log, w.dt_bias, None)
    else:
        options |= {"safe_gate": True, "gate_lower_bound": w.lower_bound}
        options |= {"a_log": w.A_log, "dt_bias": w.dt_bias}
    tensors = (w.q[0], w.k[0], w.v[0], g[0], w.beta[0].float(), w.cu_seqlens.int())

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        out, final = kimi_delta_attention(*tensors, **options, output_final_state=True)
        return out[None], final

    return call


def _bounded_gate(w: Workload) -> tuple[Any, ...]:
    if w.lower_bound is None:
        raise UnsupportedWorkload("takes bounded gates only")
    return w.A_log, w.dt_bias, w.lower_bound


def _package_file(package: str, name: str) -> Path | None:
    """Finds a package's file without importing the package, which can take many seconds."""
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return next((path for folder in folders or [] if (path := Path(folder, name)).exists()), None)


def _vllm_library() -> Path | None:
    named = os.environ.get(VLLM_LIBRARY)
    return Path(named) if named else _package_file("vllm", "_flashkda_C.abi3.so")


PEERS = {
    "fla": Peer(fla, lambda: _package_file("fla", "ops/kda") is not None, stalls=True),
    "flashkda": Peer(flashkda, lambda: importlib.util.find_spec("flash_kda") is not None),
    "flashkda_vllm": Peer(flashkda_vllm, lambda: _vllm_library() is not None),
    "cudnn": Peer(cudnn, lambda: _package_file("cudnn", "linear_attention") is not None),
}
GDN_PEERS = {
    "fla": Peer(fla_gdn, PEERS["fla"].installed, stalls=True),
    **{
        name: Peer(
            functools.partial(flashinfer, split=split),
            lambda: _package_file("flashinfer", "gdn_prefill.py") is not None,
        )
        for name, split in (("flashinfer", False), ("flashinfer_split", True))
    },
}
