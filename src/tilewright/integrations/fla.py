"""Tilewright as a backend of flash-linear-attention: after `register()`, FLA's delta rules run on it.

That covers KDA's prefill and decode, and Gated DeltaNet's prefill. FLA asks no backend for its decode.

FLA asks a backend before it has checked anything, and serves a call itself if the backend declines. FLA also
checks less than Tilewright does, so a call that Tilewright's checks refuse is handed back to FLA.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from tilewright.integrations.hosts import announce
from tilewright.kda.api import chunk_kda, fused_recurrent_kda
from tilewright.kda.common.limits import LARGEST_DIM
from tilewright.kda.gated_delta_rule import chunk_gated_delta_rule
from tilewright.kda.intra_chunk.plan import DIM
from tilewright.runtime.device import Device, describe_device

__all__ = ["register"]

Verdict = tuple[bool, str | None]

_KEYWORDS = {"use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", "transpose_state_layout"}
"""What FLA reads besides its positional parameters. It ignores any other, so a call through FLA does too."""
_refusal: ContextVar[str | None] = ContextVar("refusal", default=None)
"""Why Tilewright refused the call that FLA is now being asked again."""


def register() -> None:
    """Makes Tilewright FLA's first choice in this process. `FLA_TILEWRIGHT=0` switches it off."""
    try:
        from fla import backends
        from fla.ops.gated_delta_rule import chunk as gated
        from fla.ops.kda import chunk, fused_recurrent
    except ImportError as error:
        raise ImportError(f"Tilewright's FLA backend needs fla-core 0.6 or later: {error}") from error

    policy = {"backend_type": "tilewright", "env_var": "FLA_TILEWRIGHT", "priority": 0}
    backend = type("TilewrightBackend", (backends.BaseBackend,), policy)
    for entry, verifier, ours in (
        (chunk.chunk_kda, *_prefill(chunk_kda)),
        (gated.chunk_gated_delta_rule, *_prefill(chunk_gated_delta_rule)),
        (fused_recurrent.fused_recurrent_kda_fwd, _verify_decode, _decode),
    ):
        backends.register(entry, backend=backend, verifier=verifier)(_or_else(ours, entry))


def _or_else(ours: Callable[..., Any], entry: Callable[..., Any]) -> Callable[..., Any]:
    """Calls FLA's entry point again if `ours` refuses the call, which it does before it writes anything."""

    def serve(*args: Any, **kwargs: Any) -> Any:
        try:
            return ours(*args, **kwargs)
        except (TypeError, ValueError, NotImplementedError) as refusal:
            token = _refusal.set(str(refusal))
        try:
            return entry(*args, **kwargs)
        finally:
            _refusal.reset(token)

    return serve


def _prefill(ours: Callable[..., Any]) -> tuple[Callable[..., Verdict], Callable[..., Any]]:
    """The verifier and the implementation for FLA's function of the same name, and of the same parameters."""
    name, parameters = ours.__name__, inspect.signature(ours).parameters.values()
    positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    def verify(*args: Any, **kwargs: Any) -> Verdict:
        call = dict(zip(positional, args, strict=False)) | kwargs
        return (
            _verify(name, call) if call.get("cp_context") is None else _decline(name, "it has a cp_context")
        )

    def serve(*args: Any, **kwargs: Any) -> Any:
        known = {key: x for key, x in kwargs.items() if key in _KEYWORDS or key in positional}
        results = ours(*args, **_trimmed(known, args[2] if len(args) > 2 else known["v"]))
        announce(f"FLA's {name} runs on Tilewright")
        return results

    return verify, serve


def _verify_decode(*args: Any, **kwargs: Any) -> Verdict:
    """Takes the calls that FLA's public `fused_recurrent_kda` makes."""
    if args or kwargs.get("inplace_final_state", True) or kwargs.get("ssm_state_indices") is not None:
        return _decline("fused_recurrent_kda", "it calls FLA's inner function with a state for each token")
    if kwargs["beta"].ndim == kwargs["v"].ndim:
        return _decline("fused_recurrent_kda", "it has a beta for each channel")
    return _verify("fused_recurrent_kda", kwargs)


def _decode(
    *, inplace_final_state: bool, ssm_state_indices: None = None, num_accepted_tokens: Any = None, **call: Any
) -> tuple[Tensor, Tensor | None]:
    results = fused_recurrent_kda(**_trimmed(call, call["v"]))
    announce("FLA's fused_recurrent_kda runs on Tilewright")
    return results


def _trimmed(call: dict[str, Any], v: Tensor) -> dict[str, Any]:
    """FLA reads only the first entries of a longer `A_log`. Kimi K3 stores 128 of them for its 96 heads."""
    A_log = call.get("A_log")
    if isinstance(A_log, Tensor) and v.ndim == 4 and A_log.numel() > v.shape[2]:
        return call | {"A_log": A_log.flatten()[: v.shape[2]]}
    return call


def _verify(function: str, call: dict[str, Any]) -> Verdict:
    if refusal := _refusal.get():
        return _decline(function, f"Tilewright says that {refusal}")
    device = describe_device(call["q"].device)
    if device.arch != "cpu" and (reason := device.why_no_portable_kernels()):
        return _decline(function, f"Tilewright {reason}")
    if max(call["k"].shape[-1], call["v"].shape[-1]) > LARGEST_DIM:
        return _decline(function, f"its heads are wider than {LARGEST_DIM}")
    if function == "chunk_gated_delta_rule" and device.arch != "cpu" and not _is_tuned(call, device):
        return _decline(
            function, f"only Tilewright's Hopper kernel, for 16-bit heads of {DIM}, is known to gain"
        )
    return True, None


def _is_tuned(call: dict[str, Any], device: Device) -> bool:
    return device.arch == "sm_90" and all(call[x].shape[-1] == DIM and call[x].itemsize == 2 for x in "kv")


def _decline(function: str, reason: str) -> Verdict:
    announce(f"a call of FLA's {function} runs on FLA's own kernels, since {reason}")
    return False, reason
