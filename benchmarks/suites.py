"""Named choices of rows and workloads."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.rows import CONDITIONED, LIMITS, ON_GPU, PLAIN, ROWS
from benchmarks.tables import EVERYONE, FROM_ASYNCIO, OURS, UNDER_CONDITIONS


@dataclass(frozen=True)
class Suite:
    work: frozenset[tuple[str, str]]  # rows with workloads
    rounds: int | None = None


def _each(rows: Iterable[str], workloads: str) -> frozenset[tuple[str, str]]:
    return frozenset((row, name) for row in rows for name in workloads.split() if name in ROWS[row].workloads)


_LAYERS = ["kvflow-mooncake", "kvflow-mooncake-store", "kvflow-datadist-tcp", "kvflow-datadist-local"]
_NATIVE = [name for name in PLAIN if name not in _LAYERS]
_ONE_HOST = ["kvflow-local", "kvflow-shared"]
_OVERHEADS = (
    _each(OURS, "paged concurrent lock")
    | _each(_ONE_HOST, "blocking")
    | _each([*_ONE_HOST, "nixl-shm"], "pushes")
    | _each(["kvflow-tcp"], "tickets")
    | _each(["kvflow-mooncake", "mooncake-tcp"], "latency registering")
)
_STORE = _each(_NATIVE, "store lookups writing cold replay keys spread")
_PROXY = _each(_NATIVE, "proxy routing")
_ENGINES = _each(ROWS, "steps polls sglang")
# All that the tables and the chart show, and nothing else.
_PAGE = (
    _each(EVERYONE, "paged small latency sweep paused")
    | _each([LIMITS], "paged small sweep")
    | _each(FROM_ASYNCIO, "concurrent idle")
    | _each(OURS, "link memory stalls beside fetch reshard overlap")
    | _each([*UNDER_CONDITIONS, *_LAYERS], "paged small latency store")
    | _each(UNDER_CONDITIONS, "link")
    | _each(_NATIVE, "barrier")
    | _STORE
    | _PROXY
    | _ENGINES
)

SUITES = {
    "page": Suite(_PAGE),
    "speed": Suite(_each([*_NATIVE, LIMITS], "paged small concurrent latency sweep store lookups barrier")),
    "conditions": Suite(_each(CONDITIONED, "paged small latency"), rounds=3),
    "encryption": Suite(
        _each([row for row in CONDITIONED if row.endswith("@veth")], "paged small latency link")
    ),
    "overheads": Suite(_OVERHEADS),
    "store": Suite(_STORE),
    "proxy": Suite(_PROXY),
    "engines": Suite(_ENGINES),
    "cuda": Suite(_each(ON_GPU, "offload paged reshard store product"), rounds=3),
}
