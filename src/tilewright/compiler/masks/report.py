"""What `unmask` did to each access."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    file: str
    line: int
    kind: str
    """"load" or "store"."""
    masked: bool
    """Whether the binary still has a mask for it."""
    reason: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}: {self.kind}: {self.reason}"


@dataclass(frozen=True)
class MaskReport:
    accesses: tuple[Access, ...] = ()
    declined: str | None = None
    """Why the pass did nothing, if so."""

    def __str__(self) -> str:
        return f"unchanged: {self.declined}" if self.declined else "\n".join(map(str, self.accesses))
