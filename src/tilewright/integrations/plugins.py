"""When a server's plugin may replace its host's kernels.

A plugin reaches into its host's internals, which change without notice. So it checks each *seam*, a function
that it replaces or relies on, rather than the host's version.
"""

import functools
import importlib.metadata
import inspect
import os
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.kda.intra_chunk.plan import DIM
from tilewright.runtime.log import logger

MEASURED_FASTER = ("sm_90",)
"""The architectures on which Tilewright has beaten the hosts' kernels."""
FORCE = "force"
_READ_KEYWORD = re.compile(r"""\bkwargs(?:\.get\(|\.pop\(|\[)\s*["'](\w+)""")


class Seam(NamedTuple):
    module: str
    name: str
    parameters: str | None = None
    """What `parameters_of` gave in the tested release, separated by spaces. With None, any will do."""

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"

    def resolve(self) -> Any:
        return pkgutil.resolve_name(f"{self.module}:{self.name}")

    def replace(self, replacement: Any) -> None:
        owner, _, name = self.name.rpartition(".")
        setattr(pkgutil.resolve_name(f"{self.module}:{owner}"), name, replacement)
        _replaced.add(self)

    def mismatch(self) -> str | None:
        if self in _replaced:  # for another layer, or another model in this process
            return None
        try:
            found = self.resolve()
            actual = [] if self.parameters is None else parameters_of(found)
        except (ImportError, AttributeError) as error:
            return f"{self.path} is missing ({error})"
        except (TypeError, OSError):  # as when another plugin has replaced it
            return f"{self.path} is no longer a function with source"
        if actual == (known := (self.parameters or "").split()):
            return None
        changes = [f"now takes {x}" for x in actual if x not in known]
        changes += [f"no longer takes {x}" for x in known if x not in actual]
        return f"{self.path} {' and '.join(changes) or 'takes its parameters in another order'}"


_replaced: set[Seam] = set()


def parameters_of(function: Any) -> list[str]:
    """The function's named parameters, and then any that it reads from its `**kwargs`."""
    declared = inspect.signature(function).parameters.values()
    named = [x.name for x in declared if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return named + sorted(set(_READ_KEYWORD.findall(inspect.getsource(function))))


@dataclass(frozen=True, kw_only=True)
class Plugin:
    host: str
    """The name of the host's package."""
    tested: str
    """The release whose seams the plugin knows."""

    @property
    def switch(self) -> str:
        return f"TILEWRIGHT_{self.host.upper()}"

    @property
    def is_on(self) -> bool:
        return self._setting in ("1", "true", "yes", "on", FORCE)

    @property
    def is_forced(self) -> bool:
        return self._setting == FORCE

    def fits(self, seams: Iterable[Seam], part: str = "kernels") -> bool:
        """Whether all the seams are as they were. If not, the log names one that has changed."""
        mismatch = next(filter(None, map(Seam.mismatch, seams)), None)
        if mismatch:
            self.stand_down(mismatch, part)
        return not mismatch

    def may_replace(self, arch: str, seams: Iterable[Seam]) -> bool:
        """Whether to replace the host's kernels on a GPU of this architecture. The log says why not."""
        if not ((arch in MEASURED_FASTER or self.may_run_untimed(arch)) and self.fits(seams)):
            return False
        if self._version.split(".")[:2] != self.tested.split(".")[:2]:
            _warn_once(
                f"Tilewright was tested with {self.host} {self.tested}, not {self._version}. "
                "The functions that it replaces look the same, so it runs"
            )
        return True

    def may_run_gated_delta_net(self, *head_dims: int) -> bool:
        """The portable kernels, which take other heads, have not been timed beside a host's own."""
        tuned = all(dim == DIM for dim in head_dims)
        return tuned or self.may_run_untimed(f"Gated DeltaNet with heads of other than {DIM} channels")

    def may_run_untimed(self, where: str) -> bool:
        """Whether the user has forced Tilewright onto a GPU or a layer where it has no measured gain."""
        if not self.is_forced:
            self.stand_down(
                f"Tilewright has not been measured faster on {where}; {self.switch}={FORCE} overrides"
            )
        return self.is_forced

    def stand_down(self, reason: str, part: str = "kernels") -> None:
        _warn_once(
            f"{self.switch} is set, but the stock {part} of {self.host} {self._version} will run: {reason}"
        )

    @property
    def _setting(self) -> str:
        return os.environ.get(self.switch, "").lower()

    @property
    def _version(self) -> str:
        try:
            return importlib.metadata.version(self.host)
        except importlib.metadata.PackageNotFoundError:
            return "(version unknown)"


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
