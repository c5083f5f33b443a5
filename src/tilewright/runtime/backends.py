"""Choosing a backend: each one says why it cannot take a call, or says nothing."""

import functools
import logging
from collections.abc import Callable, Mapping
from types import ModuleType

from tilewright.runtime.device import Device

logger = logging.getLogger("tilewright")


class Declined(ValueError):
    """The backend that the user named cannot take the call."""


@functools.lru_cache(maxsize=256)
def announce(message: str) -> None:
    """Logs at INFO, once for each distinct message."""
    logger.info("%s", message)


def choose_backend(
    op: str, requested: str, device: Device, objections: Mapping[str, Callable[[], str | None]]
) -> str:
    """The backend that the user named, or for "auto" the first in `objections` that has none."""
    if requested != "auto" and requested not in objections:
        raise ValueError(f"backend must be one of {['auto', *objections]}, got {requested!r}")
    if requested == "auto" and device.interpreted:
        requested = "torch"  # the interpreter is for tests, and far slower
    reasons = []
    for name in objections if requested == "auto" else [requested]:
        reason = objections[name]()
        if reason is None:
            return name
        logger.debug("%s: backend %r declined: %s", op, name, reason)
        reasons.append(f"backend {name!r} cannot take this call: {reason}")
    raise Declined(f"{op}: {'; '.join(reasons)}")


def choose_among(
    op: str, requested: str, kernels: Mapping[str, ModuleType], problem: object, device: Device
) -> str:
    """Each of `kernels` is a plan module, with `decline`. The last resort, "torch", takes every call."""
    objections = {name: functools.partial(x.decline, problem, device) for name, x in kernels.items()}
    return choose_backend(op, requested, device, {**objections, "torch": lambda: None})
