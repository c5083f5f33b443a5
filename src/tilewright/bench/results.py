"""A benchmark's results, as data, JSON and Markdown tables."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

OURS = "tilewright"


@dataclass(frozen=True)
class Measurement:
    status: Literal["ok", "wrong", "unsupported", "failed"]
    us: float | None = None
    output_error: float | None = None
    state_error: float | None = None
    message: str | None = None


@dataclass(frozen=True)
class Row:
    gate: str
    shape: str
    floor_us: float
    results: dict[str, Measurement]

    def speedup(self, peers: Iterable[str]) -> float | None:
        """Over the fastest of `peers` that was right."""
        ours = self.results[OURS].us
        times = [us for name in peers if (us := self.results[name].us) is not None]
        return min(times) / ours if times and ours else None


@dataclass(frozen=True)
class Report:
    device: str
    versions: dict[str, str]
    backend: str
    copy_tb_per_s: float
    rows: list[Row]
    host_us: dict[str, float]

    @property
    def names(self) -> list[str]:
        """Tilewright, then its peers."""
        return list(self.rows[0].results)

    def by_gate(self) -> dict[str, list[Row]]:
        gates = dict.fromkeys(row.gate for row in self.rows)
        return {gate: [row for row in self.rows if row.gate == gate] for gate in gates}

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False) + "\n"

    def to_markdown(self) -> str:
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        parts = [f"{self.device}, copy {self.copy_tb_per_s:.3g} TB/s; {software}. Times in us."]
        parts += [_gate_section(gate, rows, self.names) for gate, rows in self.by_gate().items()]
        if self.host_us:
            parts.append(
                "Host time a call: " + ", ".join(f"{n} {us:.0f}" for n, us in self.host_us.items()) + "."
            )
        failures = {name: m.message for row in self.rows for name, m in row.results.items() if m.message}
        return "\n\n".join(parts + [f"{name} failed with {message}" for name, message in failures.items()])


def _gate_section(gate: str, rows: list[Row], names: list[str]) -> str:
    peers = names[1:]
    table = [[gate, "floor", *names, "vs fastest peer"]]
    for row in rows:
        times = (m.status if m.us is None else f"{m.us:.0f}" for m in row.results.values())
        table.append([row.shape, f"{row.floor_us:.0f}", *times, _mean_ratio([row.speedup(peers)])])
    floors = [us and row.floor_us / us for row in rows for us in [row.results[OURS].us]]
    speedups = (_mean_ratio([row.speedup(group) for row in rows]) for group in (*([p] for p in peers), peers))
    table.append(["speedup, geomean", _mean_ratio(floors), "", *speedups])
    table.append(
        ["worst error", "", *(_worst_error([row.results[name] for row in rows]) for name in names), ""]
    )
    return markdown_table(table)


def _mean_ratio(ratios: list[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    return f"{statistics.geometric_mean(known):.2f}x" if len(known) == len(ratios) else ""


def _worst_error(measurements: list[Measurement]) -> str:
    checked = [m for m in measurements if m.status in ("ok", "wrong")]
    errors = [error for m in checked for error in (m.output_error, m.state_error)]
    finite = [error for error in errors if error is not None]
    return "not finite" if len(finite) < len(errors) else f"{max(finite):.1e}" if finite else ""


def markdown_table(table: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in others)]
    lines = (
        [cells[0].ljust(first), *map(str.rjust, cells[1:], others)] for cells in (table[0], rule, *table[1:])
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
