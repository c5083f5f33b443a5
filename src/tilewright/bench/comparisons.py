"""Results that are one time beside one baseline."""

from dataclasses import dataclass

from torch import Tensor

from tilewright.bench.results import markdown_table


class WrongResult(Exception):
    """Nothing wrong is timed."""


def require_close(got: Tensor, want: Tensor, tolerance: float) -> float:
    error = float((got.double() - want).norm() / want.norm())
    if not error <= tolerance:
        raise WrongResult(f"a result of shape {list(got.shape)} errs by {error:.1e}")
    return error


@dataclass(frozen=True)
class Comparison:
    case: str
    us: float
    baseline: str = ""
    baseline_us: float | None = None


def comparison_table(rows: list[Comparison]) -> str:
    table = [["case", "tilewright", "baseline", "its time", "speedup"]]
    for row in rows:
        theirs = row.baseline_us
        against = [row.baseline, f"{theirs:.1f}", f"{theirs / row.us:.2f}x"] if theirs else [""] * 3
        table.append([row.case, f"{row.us:.1f}", *against])
    return markdown_table(table)


def heading(device: str, versions: dict[str, str]) -> str:
    return f"{device}; {', '.join(f'{name} {version}' for name, version in versions.items())}. Times in us."
