"""The report: plain text, and short enough to paste."""

from dataclasses import dataclass, field
from typing import Literal

from kvflow._util.log import safe_line
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.qualify.paths import PATHS
from kvflow.cli.qualify.survey import Survey

_ROW = "{:<12}{:<9}{:<11}{:>9}{:>11}  {:<10}{}"
_MAX_NOTES = 8


@dataclass
class Result:
    path: str
    verdict: Literal["ok", "FAILED", "skipped"] = "ok"
    carriers: list[str] = field(default_factory=list)
    speeds: list[float] = field(default_factory=list)  # GB/s of a pull, then of a push.
    cancelled: bool | None = None  # False if each pull finished before it could be cancelled.
    notes: list[str] = field(default_factory=list)

    def row(self) -> str:
        # A fallback's speed is not this path's.
        speeds = [f"{speed:.2f}" for speed in self.speeds] if self.verdict == "ok" else ["-", "-"]
        cancel = {True: "ok", False: "too quick", None: "-"}[self.cancelled]
        carriers = "+".join(self.carriers) or "-"
        return _ROW.format(self.path, self.verdict, carriers, *speeds, cancel, PATHS[self.path].what)


@dataclass
class Report:
    ours: Survey
    theirs: Survey
    remote: bool
    geometry: Geometry
    quick: bool
    results: list[Result] = field(default_factory=list)

    def paths(self, verdict: str) -> list[str]:
        return [result.path for result in self.results if result.verdict == verdict]

    def text(self) -> str:
        moved = f"{self.geometry.moved_nbytes / 1e6:,.0f} MB"
        pieces = len(self.geometry.block_nbytes) * self.geometry.moved
        lines = [
            f"kvflow qualify, {'with a listener' if self.remote else 'alone'}",
            f"This end:  {_device(self.ours)}; {_versions(self.ours)}",
            f"Other end: {_device(self.theirs)}" + (f"; {_versions(self.theirs)}" if self.remote else ""),
            f"Workload:  paged, {moved} in {pieces:,} pieces, with every byte compared"
            + ("; at --quick sizes the figures say little" if self.quick else ""),
            "",
            _ROW.format("Path", "Result", "Carried by", "Pull GB/s", "Push GB/s", "Cancel", "What"),
            *(result.row() for result in self.results),
            "",
            *(f"{each.path}: {note}" for each in self.results for note in each.notes[:_MAX_NOTES]),
            ", ".join(f"{len(self.paths(word))} {word.lower()}" for word in ("ok", "FAILED", "skipped")),
        ]
        return "\n".join(map(safe_line, lines))


def _device(end: Survey) -> str:
    return f"{end['device']} of {end['devices']} ({end['device_name']})"


def _versions(end: Survey) -> str:
    return ", ".join(f"{name} {version}" for name, version in end["versions"].items())
