"""kvflow's targets, judged from the results of one invocation.

The best peer is the best of `TCP_PEERS`, and on one host also `nixl-shm`. A verdict is `met`, `missed`, `no
target`, `no baseline` (nothing to compare with was measured) or `incomplete` (ahead of the peers that ran,
but one was left out or failed). None of them changes the exit status.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Literal

from benchmarks.drivers.offload import TO_DEVICE, TO_HOST, WAYS
from benchmarks.limits import path_of
from benchmarks.results import Result
from benchmarks.rows import LIMITS
from benchmarks.traces import CONVERSATIONS, SEEDED
from benchmarks.workloads.cuda import ALONE
from benchmarks.workloads.disk import NO_DISK, WRITING
from benchmarks.workloads.fleet import CALLS, FEW, MANY
from benchmarks.workloads.handoff import ORDERS, SPLITS, UNSHARDED
from benchmarks.workloads.replay import LARGE, MEMORIES, SMALL, WITH_DISK
from benchmarks.workloads.routing import LONG_PROMPT, SPEEDS, case_of
from benchmarks.workloads.scale import AMOUNTS, KINDS
from benchmarks.workloads.sglang import PROMPTS
from benchmarks.workloads.sglang_steps import ROLES
from benchmarks.workloads.vllm import STATES, TURNOVERS
from kvflow.cli.harness.pair import OPS
from kvflow.cli.harness.sizes import PINGS, RANKS

Key = tuple[str, str, str, str]  # row, workload, case, figure
Relation = Literal[">=", "<=", "<"]


@dataclass(frozen=True)
class Target:
    """A bound on one figure or, given `baselines`, on its ratio to the best of them."""

    work: str
    figure: Key
    relation: Relation
    bound: float | None  # None: shown, but not judged
    unit: str = "x"
    baselines: tuple[Key, ...] = ()


@dataclass(frozen=True)
class Check:
    work: str
    row: str
    measured: float
    baseline: float | None
    baseline_row: str | None
    value: float | None  # what is judged: the ratio, or else the figure itself
    unit: str
    relation: Relation
    bound: float | None
    verdict: str


@dataclass(frozen=True)
class Goal:
    """A row's work against the best of its peers and, given a `path`, against the best that C does there."""

    row: str
    workload: str
    cases: tuple[str, ...]
    figure: str
    peers: tuple[str, ...]
    bound: float
    path: str | None = None
    share_of_c: float | None = None

    def against_peers(self) -> Iterator[Target]:
        relation: Relation = ">=" if self.figure == "gb_s" else "<="
        for case in self.cases:
            ours, *rivals = ((row, self.workload, case, self.figure) for row in (self.row, *self.peers))
            yield Target(self._work(case), ours, relation, self.bound, baselines=tuple(rivals))

    def against_c(self, measured: Collection[Key]) -> Iterator[Target]:
        if self.path is None:
            return
        wanted = LIMITS + "".join(self.row.partition("@")[1:]), self.workload, self.path, self.figure
        ways = tuple(key for key in measured if (key[0], key[1], path_of(key[2]), key[3]) == wanted)
        for case in self.cases:
            ours = (self.row, self.workload, case, self.figure)
            rivals = ways or (wanted,)  # which gives "no baseline"
            yield Target(f"{self._work(case)}, against C", ours, ">=", self.share_of_c, baselines=rivals)

    def _work(self, case: str) -> str:
        return f"{self.workload} {case}, {UNITS[self.figure]}"


UNITS = {"gb_s": "GB/s", "cpu_s_per_gb": "CPU s/GB", "p50_us": "p50 us"}
TCP_PEERS = ("nixl-tcp", "mooncake-tcp", "gloo")
STORES = ("kvflow-store-tcp", "kvflow-store-local")
FIO, LMCACHE = ("fio-uring", "fio-aio", "fio-threads"), ("lmcache-buffered", "lmcache-direct")
_ALL_PEERS = ("nixl-shm", *TCP_PEERS)
_PEERS = {"kvflow-tcp": TCP_PEERS, "kvflow-local": _ALL_PEERS, "kvflow-shared": _ALL_PEERS}


def _goals() -> Iterator[Goal]:
    for path, workload, ratio, share in (
        ("tcp", "paged", 2.5, 0.85),
        ("tcp", "small", 6.0, 0.85),
        ("local", "paged", 1.5, 0.9),
        ("local", "small", 4.0, 0.85),
        ("shared", "paged", 2.4, 0.9),
        ("shared", "small", 8.0, 0.85),
    ):
        yield Goal(f"kvflow-{path}", workload, OPS, "gb_s", _PEERS[f"kvflow-{path}"], ratio, path, share)
    yield Goal("kvflow-tls@veth", "paged", OPS, "gb_s", ("nixl-tcp@veth",), 1.0, "tls", 0.85)
    for row, peers in _PEERS.items():
        yield Goal(row, "latency", tuple(PINGS), "p50_us", peers, 0.7 if row == "kvflow-tcp" else 0.5)
    for row, peers in _PEERS.items():
        yield Goal(row, "paged", OPS, "cpu_s_per_gb", peers, 0.4 if row == "kvflow-tcp" else 0.7)
    for row, ratio in ("kvflow-store-tcp", 4.0), ("kvflow-store-local", 10.0):
        yield Goal(row, "store", ("put", "get"), "gb_s", ("mooncake-store",), ratio)
    for call in "barrier", "all_gather":
        cases = tuple(f"{call} x{ranks}" for ranks in RANKS)
        yield Goal("kvflow-group", "barrier", cases, "p50_us", ("gloo",), 0.6)


GOALS = tuple(_goals())


def of_concurrent(row: str) -> Iterator[Target]:
    for op in OPS:
        concurrent, own = (row, "concurrent", f"{op} on the loop"), (row, "paged", op, "gb_s")
        yield Target(f"concurrent {op}, GB/s", (*concurrent, "gb_s"), ">=", 0.9, baselines=(own,))
        yield Target(f"concurrent {op}, loop late p99", (*concurrent, "late_p99_ms"), "<=", 2.0, " ms")


def _of_scale(row: str) -> Iterator[Target]:
    for kind in KINDS:
        for name, figure, bound in (
            ("time", "ms", 10.0),
            ("memory", "grown_mib", 10.0),
            ("threads", "threads", 1.0),
        ):
            usual, tenfold = ((row, "scale", f"{kind} {amount}", figure) for amount in AMOUNTS)
            yield Target(f"ten times the {kind}, {name}", tenfold, "<=", bound, baselines=(usual,))


def _of_row(row: str) -> Iterator[Target]:
    for case in PINGS:
        nixl = (_PEERS[row][0], "latency", case, "p50_us")
        yield Target(
            f"regions {case}, p50 us", (row, "regions", case, "p50_us"), "<=", 1.0, baselines=(nixl,)
        )
    yield from of_concurrent(row)
    for op in OPS:
        yield Target(f"read beside a large {op}, p99", (row, "beside", op, "p99_us"), "<", 1000.0, " us")
    yield Target("linking", (row, "link", "a new engine", "ms"), "<=", 5.0, " ms")
    yield from _of_scale(row)
    yield Target("idle CPU", (row, "idle", "linked", "cpu_percent"), "<", 0.5, "%")
    yield Target("engine's own memory", (row, "memory", "peak", "own_mib"), "<", 64.0, " MiB")
    for ticker in "task", "thread":
        gap = (row, "stalls", "worst", f"{ticker}_gap_ms")
        yield Target(f"worst gap of a ticker {ticker}", gap, "<=", None, " ms")
    yield from _of_handoff(row)


def _of_handoff(row: str) -> Iterator[Target]:
    pull = (row, "fetch", "pull", "gb_s")
    yield Target("fetch against pull, GB/s", (row, "fetch", "fetch", "gb_s"), ">=", 0.95, baselines=(pull,))
    for order, ratio in ("head-major", 0.7), ("token-major", 0.4):
        whole = (row, "reshard", f"{order} {UNSHARDED}", "gb_s")
        for case in (f"{order} {split}" for split in SPLITS if split != UNSHARDED):
            yield Target(f"{case}, GB/s", (row, "reshard", case, "gb_s"), ">=", ratio, baselines=(whole,))
    overlapped, after = (
        (row, "overlap", case, "total_ms") for case in ("layer by layer", "after the last layer")
    )
    yield Target("last layer, with overlap, ms", overlapped, "<=", None, baselines=(after,))
    for call in "offer", "fetch":
        many, few = ((row, "offers", case, f"{call}_us") for case in ("many", "few"))
        yield Target(f"{call} among many offers, us", many, "<=", 1.0, baselines=(few,))


def _against(work: str, ours: Key, relation: Relation, bound: float, *peers: str) -> Target:
    return Target(work, ours, relation, bound, baselines=tuple((peer, *ours[1:]) for peer in peers))


def of_store() -> Iterator[Target]:
    for row in STORES:
        for case, bound in ("match 256", 1 / 2), ("put 4 KiB", 1 / 20), ("get 4 KiB", 1 / 20):
            ours = row, "lookups", case, "p50_us"
            yield _against(f"{case} against Mooncake, p50 us", ours, "<=", bound, "mooncake-store")
        for rival, bound, peers in (
            ("fio", 0.85, FIO),
            ("Mooncake", 3.0, ["mooncake-store"]),
            ("LMCache", 1.0, LMCACHE),
        ):
            yield _against(
                f"cold get against {rival}, GB/s", (row, "cold", "get", "gb_s"), ">=", bound, *peers
            )
        busy, quiet = ((row, "writing", case, "gb_s") for case in (WRITING, NO_DISK))
        yield Target("get while writing against no disk, GB/s", busy, ">=", 0.8, baselines=(quiet,))
    for call in CALLS:
        many, few = (("kvflow-fleet", "keys", case, f"{call}_us") for case in (MANY, FEW))
        yield Target(f"{call} among a hundred times the keys, p50 us", many, "<=", 1.3, baselines=(few,))


def traces_in(measured: Collection[Key]) -> list[str]:
    return list(dict.fromkeys(key[2].rpartition(", ")[0] for key in measured if key[1] == "replay"))


def of_replay(trace: str, case: str) -> Iterator[Target]:
    name = f"{trace}, {case}"
    found, lead = (("kvflow-fleet", "replay", name, figure) for figure in ("percent", "over_lru"))
    if trace == CONVERSATIONS:
        yield Target(
            f"{name}: tokens found", found, ">=", {SMALL: 8.0, LARGE: 29.0, WITH_DISK: 26.0}[case], "%"
        )
    # A disk drops whole segments, and what is in memory is on it too, so it holds less than the model does.
    yield Target(f"{name}: over LRU", lead, ">=", None if case == WITH_DISK else -1.0, " points")


def _of_mooncake_store() -> Iterator[Target]:
    for (peer, bound), case in product((("mooncake-store", 3.0), ("kvflow-store-tcp", 0.9)), ("put", "get")):
        ours = "kvflow-mooncake-store", "store", case, "gb_s"
        yield _against(f"store {case}, gb_s", ours, ">=", bound, peer)


def _of_datadist(path: str) -> Iterator[Target]:
    for op in OPS:
        layer, native = ((row, "paged", op, "gb_s") for row in (f"kvflow-datadist-{path}", f"kvflow-{path}"))
        yield Target(f"paged {op}, GB/s", layer, ">=", 0.9, baselines=(native,))


def _of_mooncake_engine() -> Iterator[Target]:
    """Mooncake's driver on `kvflow.compat`, beside the same driver on Mooncake and kvflow's own calls."""
    for workload, op in ((workload, op) for workload in ("paged", "small") for op in OPS):
        ours, original, native = (
            (row, workload, op, "gb_s") for row in ("kvflow-mooncake", "mooncake-tcp", "kvflow-tcp")
        )
        yield Target(f"{workload} {op}, GB/s", ours, ">=", 3.0, baselines=(original,))
        share = 0.9 if workload == "paged" else None
        yield Target(f"{workload} {op} against native, GB/s", ours, ">=", share, baselines=(native,))


def of_overheads() -> Iterator[Target]:
    def ratio(work: str, ours: Key, bound: float, baseline: Key) -> Target:
        return Target(work, ours, "<=", bound, baselines=(baseline,))

    one_host = "kvflow-local", "kvflow-shared"
    for row in one_host:
        blocking, awaited = ((row, "blocking", case, "p50_us") for case in ("blocking", "awaited"))
        yield ratio("blocking 4 KiB pull against awaited, p50 us", blocking, 1.5, awaited)
    for case in PINGS:
        ours, original = ((row, "latency", case, "p50_us") for row in ("kvflow-mooncake", "mooncake-tcp"))
        yield ratio(f"{case} against Mooncake, p50 us", ours, 0.5, original)
    fetch, pull = (("kvflow-tcp", "tickets", case, "p50_us") for case in ("fetch", "pull"))
    yield ratio("4 KiB fetch against pull, p50 us", fetch, 4.0, pull)
    for row, case in product(one_host, ("warm", "cold")):
        ours, nixl = ((each, "pushes", case, "p50_us") for each in (row, "nixl-shm"))
        yield ratio(f"{case} 32 KiB push against NIXL, p50 us", ours, 0.5, nixl)
    usual, tenfold = (("kvflow-mooncake", "registering", amount, "ms") for amount in AMOUNTS)
    yield ratio("registering ten times the regions, ms", tenfold, 10.0, usual)


def _of_proxy(row: str) -> Iterator[Target]:
    yield Target("added to a request, p50", (row, "proxy", "one at a time", "added_us"), "<=", 1000.0, " us")
    yield Target("streams lost", (row, "proxy", "many streams", "lost"), "<=", 0.0, "")
    yield Target("memory with many streams", (row, "proxy", "many streams", "peak_mib"), "<", 200.0, " MiB")
    yield Target("most streams, lost", (row, "proxy", "most streams", "lost"), "<=", 0.0, "")


def of_router() -> Iterator[Target]:
    """On the work that `sglang-router` does too."""
    for work, case, figure, relation in (
        ("requests a second", "requests", "per_s", ">="),
        ("CPU for a request, us", "requests", "cpu_us", "<="),
        ("CPU for a chunk in a flood, us", "chunks", "cpu_us", "<="),
        ("CPU for a chunk at a model's pace, us", "most streams", "cpu_us", "<="),
    ):
        ours, rival = ((row, "proxy", case, figure) for row in ("kvflow-bootstrap", "sglang-router"))
        yield Target(work, ours, relation, 1.0, baselines=(rival,))
    yield Target(
        "routing a 1 MB prompt, p50",
        ("kvflow-bootstrap", "routing", LONG_PROMPT, "p50_us"),
        "<",
        1000.0,
        " us",
    )


def of_routing(trace: str) -> Iterator[Target]:
    for case in (case_of(trace, speed) for speed in SPEEDS):
        for row, bound in ("round-robin", 0.75), ("least-calls", 0.75), ("sglang-router", 1.0):
            ours, rival = ((each, "routing", case, "mean_s") for each in ("kvflow-bootstrap", row))
            yield Target(f"first token against {row}, {case}", ours, "<=", bound, baselines=(rival,))


def of_cuda(measured: Collection[Key]) -> Iterator[Target]:
    def at_least(work: str, ours: Key, bound: float | None, baseline: Key) -> Target:
        return Target(work, ours, ">=", bound, baselines=(baseline,))

    def offload(row: str, case: str) -> Key:
        return row, "offload", case, "gb_s"

    for case, rival, bound in (
        (f"paged {TO_DEVICE}", "flat", 0.85),
        (f"paged {TO_HOST}", "flat", 0.85),
        (f"small {TO_DEVICE}", "flat", 0.6),
        (f"small {TO_DEVICE}", "batch", 3.0),
    ):
        work = f"{case} against {rival}, GB/s"
        yield at_least(work, offload("kvflow-cuda", case), bound, offload(f"cuda-{rival}", case))
    for op in OPS:
        ours, nixl, plain = (
            (row, "paged", op, "gb_s") for row in ("kvflow-cuda-ipc", "nixl-ipc", "cuda-ipc")
        )
        if nixl in measured:
            yield at_least(f"paged {op} against NIXL, GB/s", ours, 5.0, nixl)
        # It is shown even beside NIXL's, where it tells whether UCX fell back to something slower than IPC.
        yield at_least(
            f"paged {op} against plain copies, GB/s", ours, None if nixl in measured else 5.0, plain
        )
    for order, split in product(ORDERS, ("TP 4 to 2", "blocks 16 to 128")):
        ours, whole = (
            ("kvflow-cuda-ipc", "reshard", f"{order} {each}", "gb_s") for each in (split, UNSHARDED)
        )
        yield at_least(f"{order} {split}, GB/s", ours, 0.8, whole)
    for call, way in ("put", TO_HOST), ("get", TO_DEVICE):
        ours = "kvflow-cuda-store", "store", call, "gb_s"
        yield at_least(f"store {call} against flat, GB/s", ours, 0.8, offload("cuda-flat", f"paged {way}"))
    for case in (f"beside paged {way}" for way in WAYS):
        beside, alone = (("kvflow-cuda", "product", each, "tflop_s") for each in (case, ALONE))
        yield at_least(f"product {case}, TFLOP/s", beside, 0.95, alone)


def numbers(results: Iterable[Result]) -> dict[Key, float]:
    return {
        (result.row, result.workload, result.case, name): value
        for result in results
        for name, value in result.figures.items()
        if not isinstance(value, str)
    }


def every_target(measured: Collection[Key]) -> list[Target]:
    targets = [target for goal in GOALS for target in (*goal.against_peers(), *goal.against_c(measured))]
    targets += [target for row in _PEERS for target in _of_row(row)]
    targets.append(
        Target("import, beyond NumPy", ("kvflow-package", "import", "beyond NumPy", "ms"), "<=", 50.0, " ms")
    )
    targets += [*of_store(), *_of_mooncake_store()]
    targets.append(
        Target("memory for a key", ("kvflow-fleet", "keys", MANY, "nbytes_per_key"), "<", 120.0, " B")
    )
    for trace, case in product(dict.fromkeys([SEEDED, CONVERSATIONS, *traces_in(measured)]), MEMORIES):
        targets += of_replay(trace, case)
    targets += [
        *_of_proxy("kvflow-proxy"),
        *_of_proxy("kvflow-bootstrap"),
        *of_router(),
        *of_routing(CONVERSATIONS),
    ]
    targets.append(
        Target("most streams, lost", ("kvflow-bootstrap-x2", "proxy", "most streams", "lost"), "<=", 0.0, "")
    )
    targets += [*_of_datadist("tcp"), *_of_datadist("local")]
    targets += [*_of_mooncake_engine(), *of_overheads(), *of_cuda(measured)]
    for case in "paged", "small":
        figure = ("kvflow-chain", "requests", case, "ns_per_piece")
        targets.append(Target(f"building requests, {case}", figure, "<", 100.0, " ns"))
    for case in *STATES, *TURNOVERS:
        targets.append(Target(f"a step, {case}", ("kvflow-vllm", "steps", case, "p50_us"), "<", 200.0, " us"))
    for role in ROLES:
        targets.append(
            Target(f"a step, {role}", ("kvflow-sglang", "polls", role, "p50_us"), "<", 200.0, " us")
        )
    return [*targets, *_of_sglang()]


def _of_sglang() -> Iterator[Target]:
    for row, case in product(("sglang-local", "sglang-tcp"), PROMPTS):
        for work, figure in ("to decode's first step", "p50_ms"), ("the schedulers' CPU", "scheduler_us"):
            ours, rival = ((each, "sglang", case, figure) for each in (row, "sglang-mooncake"))
            yield Target(f"{work}, {case}", ours, "<=", 0.5, baselines=(rival,))


def evaluate(results: Iterable[Result]) -> list[Check]:
    """Judge each target whose kvflow figure was measured."""
    figures = numbers(results)
    return [judge(target, figures) for target in every_target(figures) if target.figure in figures]


def judge(target: Target, figures: Mapping[Key, float]) -> Check:
    measured = figures[target.figure]
    rivals = [
        (figures[key], key[2] if key[0] == LIMITS else key[0]) for key in target.baselines if key in figures
    ]
    best = max if target.relation == ">=" else min
    baseline, baseline_row = best(rivals) if rivals else (None, None)
    value = measured / baseline if baseline else None if target.baselines else measured

    if target.bound is None:
        verdict = "no target"
    elif value is None:
        verdict = "no baseline"
    elif not _holds(value, target.relation, target.bound):
        verdict = "missed"
    elif len(rivals) < len(target.baselines):
        verdict = "incomplete"  # a peer that was left out might be the best one
    else:
        verdict = "met"
    return Check(
        work=target.work,
        row=target.figure[0],
        measured=measured,
        baseline=baseline,
        baseline_row=baseline_row,
        value=value,
        unit=target.unit,
        relation=target.relation,
        bound=target.bound,
        verdict=verdict,
    )


def _holds(value: float, relation: Relation, bound: float) -> bool:
    return {">=": value >= bound, "<=": value <= bound, "<": value < bound}[relation]
