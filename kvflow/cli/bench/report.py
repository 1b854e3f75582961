"""The results, and their table. `--json` prints the fields of `Report`."""

from dataclasses import dataclass, field
from typing import Any

# The table's lines: a unit, and the figures in its cell. The JSON has a few more.
_UNITS = {
    "GB/s": ["gb_s"],
    "CPU s/GB": ["cpu_s_per_gb"],
    "loop late p99, ms": ["late_p99_ms"],
    "p50 / p99, us": ["p50_us", "p99_us"],
}
_HEADINGS = "Workload", "Case", "Unit"


@dataclass(frozen=True)
class Result:
    transport: str
    workload: str
    case: str
    figures: dict[str, float]


@dataclass
class Report:
    machine: dict[str, Any]
    peer: dict[str, Any] | None
    quick: bool
    rounds: int
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # why, by transport or workload

    def table(self) -> str:
        lines = [f"Host: {_summary(self.machine)}"]
        lines += [f"Peer: {_summary(self.peer)}"] if self.peer else []
        lines += ["", *_aligned(self._rows()), ""]
        if any(result.transport == "shared" for result in self.results):
            lines += ["shared is the local transport on kvflow.empty memory."]
        lines += [f"Skipped {what}: {why}" for what, why in self.skipped.items()]
        lines += [f"Every byte arrived intact. Timed rounds of each case: {self.rounds}."]
        lines += ["These were --quick sizes: the figures say little about speed."] if self.quick else []
        return "\n".join(lines)

    def _rows(self) -> list[list[str]]:
        transports = list(dict.fromkeys(result.transport for result in self.results))
        rows = [[*_HEADINGS, *transports]]
        for workload in dict.fromkeys(result.workload for result in self.results):
            for unit, names in _UNITS.items():
                if unit == "CPU s/GB" and workload in ("concurrent", "latency", "sweep"):
                    continue
                cells: dict[str, dict[str, str]] = {}
                for result in self.results:
                    if result.workload == workload and names[0] in result.figures:
                        cell = " / ".join(_number(result.figures[name]) for name in names)
                        cells.setdefault(result.case, {})[result.transport] = cell
                for case, row in cells.items():
                    rows.append([workload, case, unit, *(row.get(name, "") for name in transports)])
        return rows


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [
        "  ".join(
            cell.ljust(width) if column < len(_HEADINGS) else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def _number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _summary(machine: dict[str, Any]) -> str:
    text = "{host}, {cpus} cores of {processor}, Linux {kernel}, kvflow {kvflow}, blocks on {device}"
    return text.format_map(machine) + (f" ({machine['gpu']})" if machine.get("gpu") else "")
