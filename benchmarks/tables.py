"""The tables of the performance page and the README. Each raises KeyError if it lacks a figure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from benchmarks import targets
from benchmarks.limits import path_of
from benchmarks.record import Record
from benchmarks.rows import CONDITIONED, LIMITS
from benchmarks.targets import GOALS, Check, Goal, Target
from benchmarks.traces import SEEDED
from benchmarks.workloads.disk import NO_DISK, WRITING
from benchmarks.workloads.fleet import MANY
from benchmarks.workloads.handoff import ORDERS, SPLITS
from benchmarks.workloads.replay import MEMORIES
from benchmarks.workloads.routing import LONG_PROMPT, SPEEDS, case_of
from benchmarks.workloads.scale import AMOUNTS, KINDS
from benchmarks.workloads.sglang import PROMPTS
from benchmarks.workloads.sglang_steps import ROLES
from benchmarks.workloads.vllm import STATES, TURNOVERS
from kvflow.cli.harness.sizes import PINGS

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
_WORK = {
    ("paged", "gb_s"): "Paged, GB/s",
    ("small", "gb_s"): "Small blocks, GB/s",
    ("latency", "p50_us"): "4 KiB read / 32 KiB write, µs",
    ("paged", "cpu_s_per_gb"): "Paged, CPU s/GB",
    ("store", "gb_s"): "Put / get, GB/s",
}
_PROXIES = ("kvflow-proxy", "kvflow-bootstrap", "kvflow-bootstrap-x2", "sglang-router")
_PATHS = {"tcp": "TCP", "local": "One host, ordinary memory", "shared": "One host, `kvflow.empty`"}
_BLOCKS = dict(zip(MEMORIES, ("2,000", "20,000", "2,000 and a disk of 20,000"), strict=True))
_CONDITIONS = {
    "": "None",
    "small-pages": "No huge pages",
    "torch": "`torch.empty`",
    "one-core": "One core each",
    "quota": "A quota of one core each",
    "veth": "Two network namespaces",
    "delay": "The same, and 1 ms more to a round trip",
}


def _by_row(rows: Sequence[str], *columns: Column, record: Record) -> str:
    lines = ([f"`{row}`", *(_cell(record, row, column) for column in columns)] for row in rows)
    return _table(["Row", *(column[0] for column in columns)], lines)


def _by_work(*columns: Column, record: Record) -> str:
    lines = ([column[0], *(_cell(record, row, column) for row in OURS)] for column in columns)
    return _table(["Work", *(f"`{row}`" for row in OURS)], lines)


def _peers(record: Record) -> str:
    def line(goal: Goal) -> list[str]:
        checks = record.judge(list(goal.against_peers()))
        peers = " / ".join(dict.fromkeys(f"`{check.baseline_row}`" for check in checks))
        baseline = f"{_numbers(check.baseline for check in checks)} {peers}"
        return [f"`{goal.row}`", _title(goal), *_verdicts(record, list(goal.against_peers()), baseline)]

    lines = [line(goal) for goal in GOALS]
    for row in OURS:
        rates = [target for target in targets.of_concurrent(row) if target.baselines]
        own = f"{_numbers(check.baseline for check in record.judge(rates))} its own paged rate"
        lines.append([f"`{row}`", "64 in flight, GB/s", *_verdicts(record, rates, own)])
    return _table(["Row", "Work", "kvflow", "Best peer", "Ratio", "Over the runs", "Target"], lines)


def _against_c(record: Record) -> str:
    def line(goal: Goal) -> list[str]:
        bounds = list(goal.against_c(record.figures))
        best = record.judge(bounds)[0]
        baseline = f"{_numbers([best.baseline])} {best.baseline_row}"
        return [f"`{goal.row}`", _title(goal), *_verdicts(record, bounds, baseline)]

    header = ["Row", "Work", "kvflow", "Best of plain C", "Ratio", "Over the runs", "Target"]
    return _table(header, (line(goal) for goal in GOALS if goal.path))


def _verdicts(record: Record, bounds: Sequence[Target], baseline: str) -> list[str]:
    checks, spread = record.judge(bounds), record.spread(bounds)
    missed = ", **missed**" if any(check.verdict == "missed" for check in checks) else ""
    return [
        _numbers(check.measured for check in checks),
        baseline,
        _times(checks),
        f"{min(spread):.2f} to {max(spread):.2f}" if spread else "",
        f"{'≥' if checks[0].relation == '>=' else '≤'} {checks[0].bound:g}×{missed}",
    ]


def _ratios(record: Record) -> str:
    goals = {(goal.row, goal.workload, goal.figure): goal for goal in GOALS}

    def line(path: str) -> list[str]:
        paged, small, latency = (
            goals[f"kvflow-{path}", *work]
            for work in (("paged", "gb_s"), ("small", "gb_s"), ("latency", "p50_us"))
        )
        shares = record.judge(list(paged.against_c(record.figures)))
        return [
            _PATHS[path],
            *(_times(record.judge(list(goal.against_peers())), 1) for goal in (paged, small)),
            _times(record.judge(list(latency.against_peers()))),
            " / ".join(f"{check.value:.0%}" for check in shares),
        ]

    header = ["Against the best peer", "Paged", "Small blocks", "Time for a 4 KiB read / 32 KiB write"]
    return _table([*header, "Paged, against plain C"], map(line, _PATHS))


def _best_of_c(record: Record, row: str, workload: str, path: str) -> float:
    rates = [
        value
        for key, value in record.figures.items()
        if (key[0], key[1], path_of(key[2]), key[3]) == (row, workload, path, "gb_s")
    ]
    if not rates:
        raise KeyError((row, workload))
    return max(rates)


def _conditions(record: Record) -> str:
    def cells(row: str) -> list[str]:
        if row in record.not_run:
            return ["not run"] * 4
        if not row.startswith(LIMITS):
            return [_cell(record, row, column) for column in (PAGED, SMALL, READ, WRITE)]
        rates = [_best_of_c(record, row, workload, "tcp") for workload in ("paged", "small")]
        times = [
            min(record.figures[row, "latency", f"tcp {case}{way}", "p50_us"] for way in ("", " spinning"))
            for case in PINGS
        ]
        return [_numbers([value]) for value in rates + times]

    def lines() -> Iterator[list[str]]:
        for row in (*OURS, "nixl-tcp", "nixl-shm", *CONDITIONED):
            base, _, condition = row.partition("@")
            yield [_CONDITIONS[condition], "Plain C" if base == LIMITS else f"`{base}`", *cells(row)]

    return _table(["Condition", "Row", *(column[0] for column in (PAGED, SMALL, READ, WRITE))], lines())


def _scale(record: Record) -> str:
    def line(kind: str, row: str) -> list[str]:
        cases = [f"{kind} {amount}" for amount in AMOUNTS]
        counts, grown, threads = (
            " / ".join(f"{record.figures[row, 'scale', case, figure]:,.0f}" for case in cases)
            for figure in ("count", "grown_mib", "threads")
        )
        return [
            f"{counts} {kind}",
            f"`{row}`",
            _cell(record, row, ("", "scale", cases, "ms")),
            grown,
            threads,
        ]

    lines = (line(kind, row) for kind in KINDS for row in OURS)
    return _table(["Usual / ten times", "Row", "ms", "Memory grew by, MiB", "Threads"], lines)


def _layers(record: Record) -> str:
    def ratio(row: str, other: str | None, column: Column) -> str:
        if other is None:
            return "not run"
        _, workload, cases, figure = column
        pairs = ([(each, workload, case, figure) for each in (row, other)] for case in cases)
        return _times(
            record.judge([Target("", ours, ">=", None, baselines=(theirs,)) for ours, theirs in pairs])
        )

    lines = (
        [f"`{row}`", work[0], ratio(row, original, work), ratio(row, native, work)]
        for row, work, original, native in LAYERS
    )
    return _table(["Row", "Work", "Against the original", "Against native"], lines)


def _each_ratio(bounds: Callable[[], Iterable[Target]], figure: str, record: Record) -> str:
    def line(target: Target) -> list[str]:
        baseline = _numbers(check.baseline for check in record.judge([target]))
        work = target.work[0].upper() + target.work[1:].replace(" us", " µs")
        return [f"`{target.figure[0]}`", work, *_verdicts(record, [target], baseline)]

    header = ["Row", "Work", figure, "Against", "Ratio", "Over the runs", "Target"]
    return _table(header, map(line, bounds()))


def _cold(record: Record) -> str:
    def cell(row: str) -> str:
        lacking = row in record.not_run and (row, "cold", "get", "gb_s") not in record.figures
        return "not run" if lacking else _cell(record, row, ("", "cold", ["get"], "gb_s"))

    rows = *targets.STORES, "mooncake-store", *targets.LMCACHE, *targets.FIO
    return _table(["Row", "Paged get from a cold disk, GB/s"], ([f"`{row}`", cell(row)] for row in rows))


def _replay(record: Record) -> str:
    def line(trace: str, case: str) -> list[str]:
        found, lru, speed = (
            record.figures["kvflow-fleet", "replay", f"{trace}, {case}", figure]
            for figure in ("percent", "lru_percent", "requests_per_s")
        )
        bounds = [
            f"≥ {check.bound if check.unit == '%' else lru + check.bound:.1f}"
            + (", **missed**" if check.verdict == "missed" else "")
            for check in record.judge(list(targets.of_replay(trace, case)))
            if check.bound is not None
        ]
        return [f"`{trace}`", _BLOCKS[case], f"{found:.1f}", f"{lru:.1f}", "; ".join(bounds), f"{speed:.0f}"]

    lines = (
        line(trace, case) for trace in targets.traces_in(record.figures) or [SEEDED] for case in MEMORIES
    )
    return _table(["Trace", "Blocks", "Tokens found, %", "By LRU, %", "Targets", "Requests a second"], lines)


def _lock(record: Record) -> str:
    rdma = ["kvflow-rdma"] if any(key[:2] == ("kvflow-rdma", "lock") for key in record.figures) else []
    columns = (
        (f"{title}, at the {end}, ms/GB", "lock", [f"{work} {op}" for op in BOTH], f"{end}_ms_per_gb")
        for work, title in (("paged", "Paged"), ("small", "Small blocks"))
        for end in ("receiver", "source")
    )
    return _by_row([*OURS, *rdma], *columns, record=record)


def missed(record: Record, previous: str) -> str:
    """The misses in `record`, and the lines of the `previous` table whose targets it does not judge anew."""
    checks = record.checks()
    unjudged = {(f"`{each.figure[0]}`", each.work) for each in targets.every_target([])}
    unjudged -= {(f"`{each.row}`", each.work) for each in checks}
    lines = [
        [
            f"`{each.row}`",
            each.work,
            f"{each.value:.2f}{each.unit}",
            f"{each.relation} {each.bound:g}{each.unit}",
        ]
        for each in checks
        if each.verdict == "missed"
    ]
    old = (line.strip("| ").split(" | ") for line in previous.splitlines()[2:])
    lines += [cells for cells in old if tuple(cells[:2]) in unjudged]
    return _table(["Row", "Work", "Result", "Target"], lines)


def _title(goal: Goal) -> str:
    if goal.workload == "barrier":
        return f"`{goal.cases[0].split()[0]}`, 2 / 4 ranks, µs"
    return _WORK[goal.workload, goal.figure]


def _cell(record: Record, row: str, column: Column) -> str:
    _, workload, cases, figure = column
    return _numbers(record.figures[row, workload, case, figure] for case in cases)


def _numbers(values: Iterable[float | None]) -> str:
    return " / ".join(
        f"{value:.{0 if not value or value >= 20 else 1 if value >= 2 else 2}f}" for value in values
    )


def _times(checks: Iterable[Check], digits: int = 2) -> str:
    return " / ".join(f"{check.value:.{digits}f}×" for check in checks)


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(line)} |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


# Each is called with `record=`.
TABLES: dict[str, Callable[..., str]] = {
    "ratios": _ratios,
    "peers": _peers,
    "c": _against_c,
    "conditions": _conditions,
    "scale": _scale,
    "layers": _layers,
    "overheads": partial(_each_ratio, targets.of_overheads, "Time"),
    "store_ratios": partial(_each_ratio, targets.of_store, "kvflow"),
    "cold": _cold,
    "replay": _replay,
    "lock": _lock,
    "headline": partial(_by_row, [row for row in EVERYONE if row != "gloo"], PAGED, SMALL, READ, IDLE),
    "transfers": partial(
        _by_row, EVERYONE, PAGED, ("CPU s/GB", "paged", BOTH, "cpu_s_per_gb"), SMALL, READ, WRITE
    ),
    "paused": partial(
        _by_row,
        EVERYONE,
        *(
            (f"4 KiB read / 32 KiB write after a pause, {p}, µs", "paused", list(PINGS), f"{p}_us")
            for p in ("p50", "p99")
        ),
    ),
    "beside": partial(
        _by_work,
        *(
            (f"4 KiB read beside a 1 GiB pull / push, {p}, µs", "beside", BOTH, f"{p}_us")
            for p in ("p50", "p99")
        ),
        ("The 1 GiB meanwhile, GB/s", "beside", BOTH, "gb_s"),
    ),
    "link": partial(_by_work, ("Linking, ms", "link", ["a new engine"], "ms")),
    "import": partial(
        _by_row,
        ["kvflow-package"],
        ("`import kvflow` beyond NumPy, ms", "import", ["beyond NumPy"], "ms"),
        ("Up to and including `kvflow.Engine`, ms", "import", ["up to the engine"], "ms"),
        ("Of which asyncio, ms", "import", ["asyncio's share"], "ms"),
    ),
    "loop": partial(
        _by_row,
        [row for row in EVERYONE if row != "gloo"],
        ("64 in flight, GB/s", "concurrent", ON_THE_LOOP, "gb_s"),
        ("A request's mean time to finish, ms", "concurrent", ON_THE_LOOP, "mean_finish_ms"),
        ("Loop late at p99, ms", "concurrent", ON_THE_LOOP, "late_p99_ms"),
        IDLE,
    ),
    "footprint": partial(
        _by_work,
        ("The engine's own memory, MiB", "memory", ["peak"], "own_mib"),
        ("Worst gap of a ticker task, ms", "stalls", ["worst"], "task_gap_ms"),
    ),
    "handoff": partial(
        _by_work,
        ("Paged `pull_blocks` / `fetch`, GB/s", "fetch", ["pull", "fetch"], "gb_s"),
        *((f"{o.capitalize()}, {s}, GB/s", "reshard", [f"{o} {s}"], "gb_s") for o in ORDERS for s in SPLITS),
        (
            "Last layer, sent whole / layer by layer, ms after compute",
            "overlap",
            ["after the last layer", "layer by layer"],
            "after_compute_ms",
        ),
        ("`offer` among 100 / 100,000, µs", "offers", ["few", "many"], "offer_us"),
        ("Small `fetch` among 100 / 100,000, µs", "offers", ["few", "many"], "fetch_us"),
    ),
    "requests": partial(
        _by_row,
        ["kvflow-chain"],
        ("Paged / small blocks, ns a piece", "requests", ["paged", "small"], "ns_per_piece"),
    ),
    "steps": partial(
        _by_row,
        ["kvflow-vllm"],
        *((f"{case.capitalize()}, µs", "steps", [case], "p50_us") for case in (*STATES, *TURNOVERS)),
    ),
    "polls": partial(
        _by_row,
        ["kvflow-sglang"],
        ("Prefill / decode, p50 µs", "polls", ROLES, "p50_us"),
        ("p99, µs", "polls", ROLES, "p99_us"),
    ),
    "sglang": partial(
        _by_row,
        ["sglang-local", "sglang-tcp", "sglang-mooncake"],
        ("Last chunk to first step, ms", "sglang", [*PROMPTS], "p50_ms"),
        ("The schedulers' CPU, µs", "sglang", [*PROMPTS], "scheduler_us"),
        ("Their other threads' CPU, ms", "sglang", [*PROMPTS], "threads_ms"),
    ),
    "store": partial(
        _by_row,
        ["kvflow-store-tcp", "kvflow-store-local", "mooncake-store"],
        STORE,
        ("256 × 4 KiB put / get, µs", "lookups", ["put 4 KiB", "get 4 KiB"], "p50_us"),
        ("Are 256 keys there, µs", "lookups", ["match 256"], "p50_us"),
    ),
    "writing": partial(
        _by_row,
        targets.STORES,
        ("Paged get with no disk / while writing, GB/s", "writing", [NO_DISK, WRITING], "gb_s"),
        ("Written meanwhile, GB/s", "writing", [WRITING], "disk_gb_s"),
    ),
    "fleet": partial(
        _by_row,
        ["kvflow-fleet"],
        ("Bytes for a key, among 10,000,000", "keys", [MANY], "nbytes_per_key"),
        ("Fullest of 32 nodes, against the mean", "spread", ["32 nodes"], "fullest"),
        ("Messages for a hit", "spread", ["32 nodes"], "one_hit"),
        ("For a miss", "spread", ["32 nodes"], "one_miss"),
        ("For 256 misses", "spread", ["32 nodes"], "256_misses"),
    ),
    "groups": partial(
        _by_row,
        ["kvflow-group", "gloo"],
        *(
            (f"`{call}`, 2 / 4 ranks, µs", "barrier", [f"{call} x2", f"{call} x4"], "p50_us")
            for call in ("barrier", "all_gather")
        ),
    ),
    "proxy": partial(
        _by_row,
        _PROXIES,
        ("Added to a request, µs", "proxy", ["one at a time"], "added_us"),
        ("Requests a second", "proxy", ["requests"], "per_s"),
        ("CPU µs a request", "proxy", ["requests"], "cpu_us"),
        ("Chunks a second", "proxy", ["chunks"], "per_s"),
        ("CPU µs a chunk", "proxy", ["chunks"], "cpu_us"),
    ),
    "streams": partial(
        _by_row,
        _PROXIES,
        *(
            (title, "proxy", ["many streams", "most streams"], figure)
            for title, figure in (
                ("Streams", "streams"),
                ("Lost", "lost"),
                ("Peak MiB", "peak_mib"),
                ("CPU µs a chunk", "cpu_us"),
            )
        ),
    ),
    "routing": partial(
        _by_row,
        ["kvflow-bootstrap", "sglang-router", "least-calls", "round-robin"],
        *(
            (title, "routing", [case_of("conversation_trace", speed) for speed in SPEEDS], figure)
            for title, figure in (
                ("Mean time to first token, s", "mean_s"),
                ("p99, s", "p99_s"),
                ("Tokens cached, %", "percent"),
            )
        ),
    ),
    "placing": partial(
        _by_row,
        ["kvflow-bootstrap"],
        ("Routing a 1 MB prompt, p50 µs", "routing", [LONG_PROMPT], "p50_us"),
        ("p99, µs", "routing", [LONG_PROMPT], "p99_us"),
    ),
}
