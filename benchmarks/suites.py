"""Named choices of rows and workloads. All but `cuda` fill the performance page."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.rows import CONDITIONED, LIMITS, ON_GPU, PLAIN, ROWS


@dataclass(frozen=True)
class Suite:
    work: frozenset[tuple[str, str]]  # rows with workloads
    rounds: int | None = None


def _each(rows: Iterable[str], workloads: str) -> frozenset[tuple[str, str]]:
    return frozenset((row, name) for row in rows for name in workloads.split() if name in ROWS[row].workloads)


_LAYERS = ["kvflow-mooncake", "kvflow-mooncake-store", "kvflow-datadist-tcp", "kvflow-datadist-local"]
_BESIDE_LAYERS = ["kvflow-tcp", "kvflow-local", "kvflow-store-tcp", "mooncake-tcp", "mooncake-store"]
_NATIVE = [name for name in PLAIN if name not in _LAYERS]
_FEATURES = "threaded regions idle memory stalls fetch reshard overlap offers requests"
_OURS, _ONE_HOST = ["kvflow-tcp", "kvflow-local", "kvflow-shared"], ["kvflow-local", "kvflow-shared"]
_OVERHEADS = (
    _each(_OURS, "paged concurrent lock")
    | _each(_ONE_HOST, "blocking")
    | _each([*_ONE_HOST, "nixl-shm"], "pushes")
    | _each(["kvflow-tcp"], "tickets")
    | _each(["kvflow-mooncake", "mooncake-tcp"], "latency registering")
)

SUITES = {
    "speed": Suite(_each([*_NATIVE, LIMITS], "paged small concurrent latency sweep store lookups barrier")),
    "strain": Suite(_each(_NATIVE, "beside paused scale link import"), rounds=3),
    "conditions": Suite(_each(CONDITIONED, "paged small latency"), rounds=3),
    "layers": Suite(_each(_LAYERS + _BESIDE_LAYERS, "paged small latency store")),
    "features": Suite(_each(_NATIVE, _FEATURES) | _each(["nixl-tcp", "nixl-shm"], "latency")),
    "overheads": Suite(_OVERHEADS),
    "store": Suite(_each(_NATIVE, "store lookups writing cold replay keys spread")),
    "proxy": Suite(_each(_NATIVE, "proxy routing")),
    "engines": Suite(_each(ROWS, "steps polls sglang")),
    "cuda": Suite(_each(ON_GPU, "offload paged reshard store product"), rounds=3),
}
