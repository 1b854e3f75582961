"""The tables of the performance page and the README. Each raises KeyError if it lacks a figure.

To add one, give it an entry in `TABLES`, its work a place in the `page` suite, and the page its marker.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from benchmarks.drivers.offload import WAYS
from benchmarks.limits import path_of
from benchmarks.record import Record
from benchmarks.rows import CONDITIONED, LIMITS
from benchmarks.targets import FIO, LMCACHE, STORES, TCP_PEERS, Key
from benchmarks.traces import CONVERSATIONS, SEEDED
from benchmarks.workloads.cuda import ALONE
from benchmarks.workloads.disk import NO_DISK, WRITING
from benchmarks.workloads.fleet import MANY
from benchmarks.workloads.handoff import ORDERS, SPLITS
from benchmarks.workloads.replay import MEMORIES
from benchmarks.workloads.routing import SPEEDS, case_of
from benchmarks.workloads.sglang import PROMPTS
from benchmarks.workloads.sglang_steps import ROLES
from benchmarks.workloads.vllm import STATES, TURNOVERS
from kvflow.cli.harness.sizes import PINGS

# A title, a workload, its cases, and the figure that each gives.
Column = tuple[str, str, Sequence[str], str]

OURS = ("kvflow-tcp", "kvflow-local", "kvflow-shared")
EVERYONE = (
    "kvflow-tls",
    "kvflow-tcp",
    "nixl-tcp",
    "mooncake-tcp",
    "gloo",
    "kvflow-local",
    "kvflow-shared",
    "nixl-shm",
)
FROM_ASYNCIO = tuple(row for row in EVERYONE if row != "gloo")
BOTH, ON_THE_LOOP = ("pull", "push"), ("pull on the loop", "push on the loop")
PAGED: Column = "Paged, GB/s", "paged", BOTH, "gb_s"
SMALL: Column = "Small blocks, GB/s", "small", BOTH, "gb_s"
READ: Column = "4 KiB read, µs", "latency", ["read 4 KiB"], "p50_us"
WRITE: Column = "32 KiB write, µs", "latency", ["write 32 KiB"], "p50_us"
IDLE: Column = "Idle, % of a core", "idle", ["linked"], "cpu_percent"
LINK: Column = "Linking, ms", "link", ["a new engine"], "ms"
STORE: Column = "Paged put / get, GB/s", "store", ["put", "get"], "gb_s"
# A layer's row, its work, and the rows of the original and of the native calls.
LAYERS = (
    *(("kvflow-mooncake", work, "mooncake-tcp", "kvflow-tcp") for work in (PAGED, SMALL, READ, WRITE)),
    ("kvflow-mooncake-store", STORE, "mooncake-store", "kvflow-store-tcp"),
    *((f"kvflow-datadist-{path}", PAGED, None, f"kvflow-{path}") for path in ("tcp", "local")),
)
CONDITIONS = {
    "small-pages": "No huge pages",
    "torch": "`torch.empty`",
    "one-core": "One core each",
    "veth": "Two network namespaces",
    "delay": "The same, 1 ms slower",
}
UNDER_CONDITIONS = [row for row in CONDITIONED if row.partition("@")[2] in CONDITIONS]
_PROXIES = ("kvflow-proxy", "kvflow-bootstrap", "kvflow-bootstrap-x2", "sglang-router")
_PATHS = {
    "tls": "TCP, encrypted",
    "tcp": "TCP, plain",
    "local": "One host, ordinary memory",
    "shared": "One host, `kvflow.empty`",
}
_BLOCKS = dict(zip(MEMORIES, ("2,000", "20,000", "2,000, disk 20,000"), strict=True))


def _by_row(rows: Sequence[str], *columns: Column, record: Record) -> str:
    lines = ([f"`{row}`", *(_cell(record, row, column) for column in columns)] for row in rows)
    return _table(["Row", *(column[0] for column in columns)], lines)


def _by_work(rows: Sequence[str], *columns: Column, record: Record) -> str:
    lines = ([column[0], *(_cell(record, row, column) for row in rows)] for column in columns)
    return _table(["Work", *(f"`{row}`" for row in rows)], lines)


def _machine(record: Record, *, gpu: bool = False) -> str:
    """Of the invocations on host memory, or of those on a GPU. The others leave the table as it is."""
    fields = {"gpu": "GPU"} if gpu else {}
    fields |= {"processor": "Processor", "cpus": "Cores", "kernel": "Linux", "python": "Python"}
    lines = dict.fromkeys(
        (*(_fact(name, each["machine"][name]) for name in fields), str(each["runs"]))
        for each in record.documents
        if bool(each["machine"]["gpu"]) == gpu
    )
    if not lines:
        raise KeyError("a run on a GPU" if gpu else "a run on host memory")
    return _table([*fields.values(), "Runs"], lines)


def _fact(field: str, value: object) -> str:
    """A version is cut to its first two numbers."""
    return ".".join(str(value).split(".")[:2]) if field in ("kernel", "python") else str(value)


def _ratios(record: Record) -> str:
    def line(path: str) -> list[str]:
        row, peers = f"kvflow-{path}", TCP_PEERS if path in ("tls", "tcp") else (*TCP_PEERS, "nixl-shm")
        ways = _ways_of_c(record, LIMITS, "paged", path)
        rates = (record.together([(row, "paged", op, "gb_s"), *ways]) for op in BOTH)
        return [
            _PATHS[path],
            *(_times(record, row, peers, column, digits=1) for column in (PAGED, SMALL)),
            _times(record, row, peers, ("", "latency", list(PINGS), "p50_us")),
            " / ".join(f"{ours / max(of_c):.0%}" for ours, *of_c in rates),
        ]

    header = ["Against the best peer", "Paged", "Small blocks", "Time for a 4 KiB read / 32 KiB write"]
    return _table([*header, "Paged, against plain C"], map(line, _PATHS))


def _plain_c(record: Record) -> str:
    lines = ([title, *_best_of_c(record, LIMITS, path)] for path, title in _PATHS.items())
    return _table(["Plain C", PAGED[0], SMALL[0]], lines)


def _conditions(record: Record) -> str:
    def cells(row: str) -> list[str]:
        if not row.startswith(LIMITS) or (row, "paged") in record.not_run:
            return [_cell(record, row, column) for column in (PAGED, SMALL, READ, WRITE)]
        times = (
            min(record.figures[row, "latency", f"tcp {case}{way}", "p50_us"] for way in ("", " spinning"))
            for case in PINGS
        )
        return [*_best_of_c(record, row, "tcp"), *(_numbers([time]) for time in times)]

    def lines() -> Iterator[list[str]]:
        unnamed = dict(CONDITIONS)
        for row in UNDER_CONDITIONS:
            base, _, condition = row.partition("@")
            yield [unnamed.pop(condition, ""), "Plain C" if base == LIMITS else f"`{base}`", *cells(row)]
            if base == LIMITS and (row, "paged") not in record.not_run:
                yield ["", "Plain C, encrypted", *_best_of_c(record, row, "tls"), "", ""]

    return _table(["Condition", "Row", *(column[0] for column in (PAGED, SMALL, READ, WRITE))], lines())


def _layers(record: Record) -> str:
    lines = (
        [
            f"`{row}`",
            work[0],
            *(_times(record, row, [other], work) if other else "not run" for other in others),
        ]
        for row, work, *others in LAYERS
    )
    return _table(["Row", "Work", "Against the original", "Against native"], lines)


def _replay(record: Record) -> str:
    def line(trace: str, case: str) -> list[str]:
        keys = (("kvflow-fleet", "replay", f"{trace}, {case}", name) for name in ("percent", "lru_percent"))
        return [f"`{trace}`", _BLOCKS[case], *(f"{record.figures[key]:.1f}" for key in keys)]

    lines = (line(trace, case) for trace in (SEEDED, CONVERSATIONS) for case in MEMORIES)
    return _table(["Trace", "Blocks", "Tokens found, %", "By LRU, %"], lines)


def _ways_of_c(record: Record, row: str, workload: str, path: str) -> list[Key]:
    wanted = row, workload, path, "gb_s"
    if not (ways := [key for key in record.figures if (*key[:2], path_of(key[2]), key[3]) == wanted]):
        raise KeyError(wanted)
    return ways


def _best_of_c(record: Record, row: str, path: str) -> list[str]:
    return [
        _numbers([max(record.figures[way] for way in _ways_of_c(record, row, workload, path))])
        for workload in ("paged", "small")
    ]


def _times(record: Record, row: str, rivals: Sequence[str], column: Column, digits: int = 2) -> str:
    """The row's figures as multiples of the best rival's."""
    _, workload, cases, figure = column
    best = max if figure == "gb_s" else min
    figures = (record.together((each, workload, case, figure) for each in (row, *rivals)) for case in cases)
    return " / ".join(f"{ours / best(theirs):.{digits}f}×" for ours, *theirs in figures)


def _cell(record: Record, row: str, column: Column) -> str:
    _, workload, cases, figure = column
    try:
        return _numbers(record.figures[row, workload, case, figure] for case in cases)
    except KeyError:
        if (row, workload) in record.not_run:
            return "not run"
        raise


def _numbers(values: Iterable[float]) -> str:
    return " / ".join(
        f"{value:.{0 if not value or value >= 20 else 1 if value >= 2 else 2}f}" for value in values
    )


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(line)} |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


# Each is called with `record=`.
TABLES: dict[str, Callable[..., str]] = {
    "ratios": _ratios,
    "headline": partial(_by_row, FROM_ASYNCIO, PAGED, SMALL, READ, IDLE),
    "machine": _machine,
    "transfers": partial(
        _by_row, EVERYONE, PAGED, ("CPU s/GB", "paged", BOTH, "cpu_s_per_gb"), SMALL, READ, WRITE
    ),
    "c": _plain_c,
    "paused": partial(
        _by_row,
        EVERYONE,
        *((f"Read / write, {p} µs", "paused", list(PINGS), f"{p}_us") for p in ("p50", "p99")),
    ),
    "loop": partial(
        _by_row,
        FROM_ASYNCIO,
        ("64 in flight, GB/s", "concurrent", ON_THE_LOOP, "gb_s"),
        ("Mean time to finish, ms", "concurrent", ON_THE_LOOP, "mean_finish_ms"),
        ("Loop late at p99, ms", "concurrent", ON_THE_LOOP, "late_p99_ms"),
        IDLE,
    ),
    "engine": partial(
        _by_work,
        OURS,
        LINK,
        ("The engine's own memory, MiB", "memory", ["peak"], "own_mib"),
        ("The loop's longest stall, ms", "stalls", ["worst"], "task_gap_ms"),
        ("4 KiB read beside a 1 GiB transfer, p99 µs", "beside", BOTH, "p99_us"),
    ),
    "conditions": _conditions,
    "linking": partial(_by_row, ["kvflow-tls@veth", "kvflow-tcp@veth"], LINK),
    "handoff": partial(
        _by_work,
        OURS,
        ("Paged `fetch`, GB/s", "fetch", ["fetch"], "gb_s"),
        *(
            (
                f"{split[0].upper()}{split[1:]}, GB/s",
                "reshard",
                [f"{order} {split}" for order in ORDERS],
                "gb_s",
            )
            for split in SPLITS
        ),
        (
            "Wait after compute, sent whole / by layer, ms",
            "overlap",
            ["after the last layer", "layer by layer"],
            "after_compute_ms",
        ),
    ),
    "store": partial(
        _by_row,
        [*STORES, "mooncake-store"],
        STORE,
        ("256 × 4 KiB put / get, µs", "lookups", ["put 4 KiB", "get 4 KiB"], "p50_us"),
        ("Matching 256 keys, µs", "lookups", ["match 256"], "p50_us"),
    ),
    "cold": partial(
        _by_row,
        [*STORES, "mooncake-store", *LMCACHE, *FIO],
        ("Paged get from a cold disk, GB/s", "cold", ["get"], "gb_s"),
    ),
    "writing": partial(
        _by_row,
        STORES,
        ("Get from memory, with no disk / while writing, GB/s", "writing", [NO_DISK, WRITING], "gb_s"),
        ("Written meanwhile, GB/s", "writing", [WRITING], "disk_gb_s"),
    ),
    "replay": _replay,
    "fleet": partial(
        _by_row,
        ["kvflow-fleet"],
        ("Index bytes a key, among 10,000,000", "keys", [MANY], "nbytes_per_key"),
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
            (title, "routing", [case_of(CONVERSATIONS, speed) for speed in SPEEDS], figure)
            for title, figure in (
                ("Mean time to first token, s", "mean_s"),
                ("p99, s", "p99_s"),
                ("Tokens cached, %", "percent"),
            )
        ),
    ),
    "sglang": partial(
        _by_row,
        ["sglang-local", "sglang-tcp", "sglang-mooncake"],
        ("Last chunk to first step, ms", "sglang", [*PROMPTS], "p50_ms"),
        ("The schedulers' CPU, µs", "sglang", [*PROMPTS], "scheduler_us"),
        ("Their other threads' CPU, ms", "sglang", [*PROMPTS], "threads_ms"),
    ),
    "steps": partial(
        _by_row,
        ["kvflow-vllm"],
        *((f"{case.capitalize()}, µs", "steps", [case], "p50_us") for case in (*STATES, *TURNOVERS)),
    ),
    "polls": partial(_by_row, ["kvflow-sglang"], ("Prefill / decode, µs", "polls", ROLES, "p50_us")),
    "layers": _layers,
    "gpu_machine": partial(_machine, gpu=True),
    "gpu_offload": partial(
        _by_row,
        ["kvflow-cuda", "cuda-batch", "cuda-flat"],
        *(
            (title, "offload", [f"{work} {way}" for way in WAYS], "gb_s")
            for title, work, *_ in (PAGED, SMALL)
        ),
    ),
    "gpu_ipc": partial(_by_row, ["kvflow-cuda-ipc", "nixl-ipc", "cuda-ipc"], PAGED),
    "gpu_store": partial(_by_row, ["kvflow-cuda-store"], STORE),
    "gpu_product": partial(
        _by_row,
        ["kvflow-cuda"],
        ("Alone, TFLOP/s", "product", [ALONE], "tflop_s"),
        (
            "Beside copies to the device / to the host",
            "product",
            [f"beside paged {way}" for way in WAYS],
            "tflop_s",
        ),
    ),
}
