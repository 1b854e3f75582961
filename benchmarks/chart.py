"""Draws bandwidth against block size, from the `sweep` workload."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.limits import path_of
from benchmarks.record import Record
from benchmarks.rows import LIMITS
from kvflow.cli.harness.sizes import size_label


@dataclass(frozen=True)
class Line:
    label: str
    row: str
    colour: str
    marker: str = ""
    path: str | None = None  # for plain C


# The background is the reader's, so every colour is a middle tone that shows on white and on black.
_INK, _BLUE, _GREEN, _ORANGE, _PINK = "#7a828c", "#2f81f7", "#1a9c6b", "#d9730d", "#c45aa8"
_PANELS = {
    "TCP": (
        Line("kvflow", "kvflow-tcp", _BLUE, "o"),
        Line("plain C", LIMITS, _BLUE, path="tcp"),
        Line("kvflow, encrypted", "kvflow-tls", _GREEN, "D"),
        Line("plain C, encrypted", LIMITS, _GREEN, path="tls"),
        Line("NIXL", "nixl-tcp", _ORANGE, "s"),
        Line("Mooncake", "mooncake-tcp", _PINK, "^"),
        Line("gloo", "gloo", _INK, "v"),
    ),
    "One host": (
        Line("kvflow, kvflow.empty", "kvflow-shared", _GREEN, "D"),
        Line("plain C, shared memory", LIMITS, _GREEN, path="shared"),
        Line("kvflow, ordinary memory", "kvflow-local", _BLUE, "o"),
        Line("plain C, ordinary memory", LIMITS, _BLUE, path="local"),
        Line("NIXL", "nixl-shm", _ORANGE, "s"),
    ),
}
_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "kvflow",  # the same figures give the same file
}


def draw(record: Record, path: Path) -> None:
    points = {line: _points(record, line) for lines in _PANELS.values() for line in lines}

    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        for axes, (title, lines) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
            for line in lines:
                rates, style = points[line], "--" if line.path else "-"
                axes.plot(
                    list(rates),
                    list(rates.values()),
                    style,
                    color=line.colour,
                    marker=line.marker,
                    label=line.label,
                )
            sizes = list(points[lines[0]])
            axes.set_xscale("log", base=2)
            axes.set_xticks(sizes, [size_label(nbytes) for nbytes in sizes])
            axes.set(title=title, xlabel="Block size", ylabel="GB/s, pulled", ylim=(0, None))
            axes.grid(axis="y", color=_INK, alpha=0.25)
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=10)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def _points(record: Record, line: Line) -> dict[int, float]:
    """The rate at each block size: for plain C, that of its best way."""
    best: dict[int, float] = {}
    for result in record.results:
        if (result.row, result.workload, path_of(result.case)) == (
            line.row,
            "sweep",
            line.path,
        ) and not result.failed:
            nbytes = int(result.figures["block_nbytes"])
            best[nbytes] = max(best.get(nbytes, 0), float(result.figures["gb_s"]))
    if not best:
        raise KeyError((line.row, "sweep"))
    return dict(sorted(best.items()))
