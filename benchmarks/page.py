"""Rewrites the tables of docs/performance.md and the README: `python -m benchmarks.page results.json`."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.environment import PACKAGE
from benchmarks.results import Figures
from benchmarks.workloads.handoff import ORDERS, SPLITS

Found = dict[tuple[str, str, str], Figures]
# A title, a workload, its cases, and the figure that each gives.
Column = tuple[str, str, Sequence[str], str]

OURS = ("kvflow-tcp", "kvflow-local", "kvflow-shared")
EVERYONE = ("kvflow-tcp", "nixl-tcp", "mooncake-tcp", "gloo", "kvflow-local", "kvflow-shared", "nixl-shm")
BOTH, ON_THE_LOOP = ("pull", "push"), ("pull on the loop", "push on the loop")
PAGED: Column = "Paged, GB/s", "paged", BOTH, "gb_s"
SMALL: Column = "Small blocks, GB/s", "small", BOTH, "gb_s"
READ: Column = "4 KiB read, µs", "latency", ["read 4 KiB"], "p50_us"
WRITE: Column = "32 KiB write, µs", "latency", ["write 32 KiB"], "p50_us"
IDLE: Column = "Idle, % of a core", "idle", ["linked"], "cpu_percent"
STORE: Column = "Paged put / get, GB/s", "store", ["put", "get"], "gb_s"
# A layer's row, its work, and the rows of the original and of the native calls.
LAYERS = (
    *(("kvflow-mooncake", work, "mooncake-tcp", "kvflow-tcp") for work in (PAGED, SMALL, READ, WRITE)),
    ("kvflow-mooncake-store", STORE, "mooncake-store", "kvflow-store-tcp"),
    *((f"kvflow-datadist-{path}", PAGED, None, f"kvflow-{path}") for path in ("tcp", "local")),
)


def tables(found: Found, targets: list[dict[str, object]]) -> dict[str, str]:
    def by_row(rows: Sequence[str], *columns: Column) -> str:
        lines = ([f"`{row}`", *(_cell(found, row, column) for column in columns)] for row in rows)
        return _table(["Row", *(column[0] for column in columns)], lines)

    def by_work(*columns: Column) -> str:
        lines = ([column[0], *(_cell(found, row, column) for row in OURS)] for column in columns)
        return _table(["Work", *(f"`{row}`" for row in OURS)], lines)

    methods = ("tcp vmsplice x2", "vm_readv x2", "non-temporal x2")
    limits = (
        [m, *(_cell(found, "limits", ("", w, [m], "gb_s")) for w in ("paged", "small"))] for m in methods
    )
    missed = (
        [
            f"`{t['row']}`",
            str(t["work"]),
            f"{t['value']:.2f}{t['unit']}",
            f"{t['relation']} {t['bound']:g}{t['unit']}",
        ]
        for t in targets
        if t["verdict"] == "missed"
    )
    return {
        "headline": by_row([row for row in EVERYONE if row != "gloo"], PAGED, SMALL, READ, IDLE),
        "transfers": by_row(EVERYONE, PAGED, ("CPU s/GB", "paged", BOTH, "cpu_s_per_gb"), SMALL, READ, WRITE),
        "limits": _table(["Plain C, two threads", PAGED[0], SMALL[0]], limits),
        "loop": by_row(
            [row for row in EVERYONE if row != "gloo"],
            ("64 in flight, GB/s", "concurrent", ON_THE_LOOP, "gb_s"),
            ("Loop late at p99, ms", "concurrent", ON_THE_LOOP, "late_p99_ms"),
            IDLE,
        ),
        "footprint": by_work(
            ("The engine's own memory, MiB", "memory", ["peak"], "own_mib"),
            ("Worst gap of a ticker task, ms", "stalls", ["worst"], "task_gap_ms"),
        ),
        "handoff": by_work(
            ("Paged `pull_blocks` / `fetch`, GB/s", "fetch", ["pull", "fetch"], "gb_s"),
            *(
                (f"{o.capitalize()}, {s}, GB/s", "reshard", [f"{o} {s}"], "gb_s")
                for o in ORDERS
                for s in SPLITS
            ),
            (
                "Last layer, sent whole / layer by layer, ms after compute",
                "overlap",
                ["after the last layer", "layer by layer"],
                "after_compute_ms",
            ),
            ("`offer` among 100 / 100,000, µs", "offers", ["few", "many"], "offer_us"),
            ("Small `fetch` among 100 / 100,000, µs", "offers", ["few", "many"], "fetch_us"),
        ),
        "requests": by_row(
            ["kvflow-chain"],
            ("Paged / small blocks, ns a piece", "requests", ["paged", "small"], "ns_per_piece"),
        ),
        "store": by_row(
            ["kvflow-store-tcp", "kvflow-store-local", "mooncake-store"],
            STORE,
            ("256 × 4 KiB put / get, µs", "lookups", ["put 4 KiB", "get 4 KiB"], "p50_us"),
            ("Are 256 keys there, µs", "lookups", ["match 256"], "p50_us"),
        ),
        "fleet": by_row(
            ["kvflow-fleet"],
            ("256 among 100,000 / 1,000,000 keys, µs", "keys", ["a tenth", "all"], "p50_us"),
            ("Bytes for a key", "keys", ["all"], "nbytes_per_key"),
            ("Fullest of 32 nodes, against the mean", "spread", ["32 nodes"], "fullest"),
            ("Messages for a hit", "spread", ["32 nodes"], "one_hit"),
            ("For a miss", "spread", ["32 nodes"], "one_miss"),
            ("For 256 misses", "spread", ["32 nodes"], "256_misses"),
        ),
        "groups": by_row(
            ["kvflow-group", "gloo"],
            *(
                (f"`{call}`, 2 / 4 ranks, µs", "barrier", [f"{call} x2", f"{call} x4"], "p50_us")
                for call in ("barrier", "all_gather")
            ),
        ),
        "proxy": by_row(
            ["kvflow-proxy", "kvflow-bootstrap", "sglang-router"],
            ("Added to a request, µs", "proxy", ["one at a time"], "added_us"),
            ("Requests a second", "proxy", ["requests"], "per_s"),
            ("Chunks a second", "proxy", ["chunks"], "per_s"),
            ("2,000 streams: lost", "proxy", ["many streams"], "lost"),
            ("Peak MiB", "proxy", ["many streams"], "peak_mib"),
            ("CPU µs a chunk", "proxy", ["many streams"], "cpu_us"),
        ),
        "layers": _table(
            ["Row", "Work", "Against the original", "Against native"],
            (
                [f"`{row}`", work[0], _ratio(found, row, original, work), _ratio(found, row, native, work)]
                for row, work, original, native in LAYERS
            ),
        ),
        "missed": _table(["Row", "Work", "Result", "Target"], missed),
    }


def _cell(found: Found, row: str, column: Column) -> str:
    _, workload, cases, figure = column
    values = (float(found[row, workload, case][figure]) for case in cases)
    return " / ".join(
        f"{value:.{0 if value >= 20 or not value else 1 if value >= 2 else 2}f}" for value in values
    )


def _ratio(found: Found, row: str, other: str | None, column: Column) -> str:
    if other is None:
        return "not run"
    _, workload, cases, figure = column
    pairs = ([float(found[each, workload, case][figure]) for each in (row, other)] for case in cases)
    return " / ".join(f"{ours / theirs:.2f}×" for ours, theirs in pairs)


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(line)} |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


def main(paths: Sequence[str]) -> None:
    documents = [json.loads(Path(path).read_text()) for path in paths]
    if not documents or any(document["smoke"] for document in documents):
        sys.exit("Give the --json output of a full run.")
    found = {(r["row"], r["workload"], r["case"]): r["figures"] for d in documents for r in d["results"]}
    try:
        made = tables(found, [target for document in documents for target in document["targets"]])
    except KeyError as missing:
        sys.exit(f"The results lack {missing}.")
    for page in PACKAGE.parent / "README.md", PACKAGE.parent / "docs" / "performance.md":
        marked = r"(<!-- table (\w+) -->\n).*?(<!-- end -->)"
        page.write_text(re.sub(marked, lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page.read_text(), flags=re.S))


if __name__ == "__main__":
    main(sys.argv[1:])
