"""kvflow's targets, judged from the results of one invocation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from benchmarks.method.sizes import PINGS
from benchmarks.pair import OPS
from benchmarks.results import Result
from benchmarks.workloads.handoff import SPLITS, UNSHARDED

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


_TCP_PEERS = ("nixl-tcp", "mooncake-tcp", "gloo")
# For each row: NIXL on the same path, the peers for paged work and its ratio, the peers for small blocks.
_RIVALS = {
    "kvflow-tcp": ("nixl-tcp", _TCP_PEERS, 2.0, _TCP_PEERS),
    "kvflow-local": ("nixl-shm", ("nixl-shm",), 1.3, ("nixl-shm", *_TCP_PEERS)),
    "kvflow-shared": ("nixl-shm", ("nixl-shm",), 2.0, ("nixl-shm", *_TCP_PEERS)),
}


def of_row(row: str) -> Iterator[Target]:
    nixl, paged_peers, paged_ratio, small_peers = _RIVALS[row]
    for workload, peers, ratio in ("paged", paged_peers, paged_ratio), ("small", small_peers, 3.0):
        for op in OPS:
            rivals = tuple((peer, workload, op, "gb_s") for peer in peers)
            yield Target(f"{workload} {op}, GB/s", (row, workload, op, "gb_s"), ">=", ratio, baselines=rivals)
    for workload, calls in ("latency", "blocks"), ("regions", "regions"):
        for case in PINGS:
            rival = (nixl, "latency", case, "p50_us")
            figure = (row, workload, case, "p50_us")
            yield Target(f"{case} ({calls}), p50 us", figure, "<=", 1.0, baselines=(rival,))
    for op in OPS:
        concurrent, own = (row, "concurrent", f"{op} on the loop"), (row, "paged", op, "gb_s")
        yield Target(f"concurrent {op}, GB/s", (*concurrent, "gb_s"), ">=", 0.8, baselines=(own,))
        yield Target(f"concurrent {op}, loop late p99", (*concurrent, "late_p99_ms"), "<=", 3.0, " ms")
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


def _of_store() -> Iterator[Target]:
    def against(peer: str, row: str, *figure: str, relation: Relation, bound: float) -> Target:
        workload, case, name = figure
        return Target(
            f"{workload} {case}, {name}",
            (row, workload, case, name),
            relation,
            bound,
            baselines=((peer, workload, case, name),),
        )

    for row, ratio in ("kvflow-store-tcp", 3.0), ("kvflow-store-local", 6.0):
        for case in "put", "get":
            yield against("mooncake-store", row, "store", case, "gb_s", relation=">=", bound=ratio)
        for case in "put 4 KiB", "get 4 KiB", "match 256":
            yield against("mooncake-store", row, "lookups", case, "p50_us", relation="<=", bound=1.0)
    for peer, ratio in ("mooncake-store", 3.0), ("kvflow-store-tcp", 0.9):
        for case in "put", "get":
            yield against(peer, "kvflow-mooncake-store", "store", case, "gb_s", relation=">=", bound=ratio)
    for case in (f"{call} x{ranks}" for ranks in (2, 4) for call in ("barrier", "all_gather")):
        yield against("gloo", "kvflow-group", "barrier", case, "p50_us", relation="<=", bound=1.0)
    few, many = (("kvflow-fleet", "keys", case, "p50_us") for case in ("a tenth", "all"))
    yield Target("look-up among many keys, us", many, "<=", 1.2, baselines=(few,))
    yield Target("memory for a key", ("kvflow-fleet", "keys", "all", "nbytes_per_key"), "<", 400.0, " B")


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
    for case in PINGS:
        ours, original = ((row, "latency", case, "p50_us") for row in ("kvflow-mooncake", "mooncake-tcp"))
        yield Target(f"{case}, p50 us", ours, "<=", None, baselines=(original,))


def _of_proxy(row: str) -> Iterator[Target]:
    yield Target("added to a request, p50", (row, "proxy", "one at a time", "added_us"), "<=", 1000.0, " us")
    yield Target("streams lost", (row, "proxy", "many streams", "lost"), "<=", 0.0, "")
    yield Target("memory with many streams", (row, "proxy", "many streams", "peak_mib"), "<", 200.0, " MiB")
    for case in "requests", "chunks":
        rival = ("sglang-router", "proxy", case, "per_s")
        yield Target(f"{case} a second", (row, "proxy", case, "per_s"), ">=", None, baselines=(rival,))


def evaluate(results: Iterable[Result]) -> list[Check]:
    """Judge each target whose kvflow figure was measured."""
    figures = {
        (result.row, result.workload, result.case, name): value
        for result in results
        for name, value in result.figures.items()
        if not isinstance(value, str)
    }
    targets = [target for row in _RIVALS for target in of_row(row)]
    targets += [*_of_store(), *_of_proxy("kvflow-proxy"), *_of_proxy("kvflow-bootstrap")]
    targets += [*_of_datadist("tcp"), *_of_datadist("local")]
    targets += _of_mooncake_engine()
    for case in "paged", "small":
        figure = ("kvflow-chain", "requests", case, "ns_per_piece")
        targets.append(Target(f"building requests, {case}", figure, "<", 100.0, " ns"))
    return [_judge(target, figures) for target in targets if target.figure in figures]


def _judge(target: Target, figures: dict[Key, float]) -> Check:
    measured = figures[target.figure]
    rivals = [(figures[key], key[0]) for key in target.baselines if key in figures]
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
