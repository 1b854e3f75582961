"""A workload takes a row and the sizes, and yields its cases with their figures."""

from collections.abc import Callable

from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads import (
    barrier,
    faults,
    fleet,
    handoff,
    idle,
    latency,
    memory,
    proxy,
    rdma,
    stalls,
    store,
    throughput,
)

WORKLOADS: dict[str, Callable[[Row, Sizes], Cases]] = {
    "paged": throughput.paged,
    "small": throughput.small,
    "concurrent": throughput.concurrent,
    "latency": latency.measure,
    "regions": latency.measure,  # the driver sees the name, and calls read and write
    "idle": idle.measure,
    "memory": memory.measure,
    "stalls": stalls.measure,
    "fetch": handoff.fetch,
    "reshard": handoff.reshard,
    "overlap": handoff.overlap,
    "offers": handoff.offers,
    "requests": rdma.requests,
    "doorbells": rdma.doorbells,
    "store": store.measure,
    "lookups": store.lookups,
    "keys": fleet.keys,
    "spread": fleet.spread,
    "barrier": barrier.measure,
    "proxy": proxy.measure,
    "faults": faults.measure,
}
