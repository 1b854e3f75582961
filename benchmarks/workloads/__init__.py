"""A workload yields its cases with their figures."""

from collections.abc import Callable

from benchmarks.pair import Pairs
from benchmarks.results import Cases
from benchmarks.rows import Row
from benchmarks.sizes import Sizes
from benchmarks.workloads import (
    barrier,
    cuda,
    disk,
    faults,
    fleet,
    handoff,
    idle,
    latency,
    memory,
    overheads,
    proxy,
    rdma,
    replay,
    routing,
    scale,
    sglang,
    sglang_steps,
    stalls,
    startup,
    store,
    throughput,
    vllm,
)

# These share a row's two processes. The largest pools come first, so that the later ones fit.
SHARING: dict[str, Callable[[Pairs, Sizes], Cases]] = {
    "paged": throughput.paged,
    "concurrent": throughput.concurrent,
    "threaded": throughput.threaded,
    "small": throughput.small,
    "sweep": throughput.sweep,
    "latency": latency.back_to_back,
    "paused": latency.paused,
    "pushes": latency.pushes,
}
# These start their own.
ALONE: dict[str, Callable[[Row, Sizes], Cases]] = {
    "regions": latency.regions,
    "blocking": overheads.blocking,
    "tickets": overheads.tickets,
    "registering": overheads.registering,
    "lock": overheads.lock,
    "beside": latency.beside,
    "scale": scale.measure,
    "link": startup.link,
    "import": startup.importing,
    "idle": idle.measure,
    "memory": memory.measure,
    "stalls": stalls.measure,
    "fetch": handoff.fetch,
    "reshard": handoff.reshard,
    "overlap": handoff.overlap,
    "offers": handoff.offers,
    "requests": rdma.requests,
    "doorbells": rdma.doorbells,
    "offload": cuda.offload,
    "store": store.measure,
    "lookups": store.lookups,
    "writing": disk.writing,
    "replay": replay.measure,
    "keys": fleet.keys,
    "spread": fleet.spread,
    "barrier": barrier.measure,
    "proxy": proxy.measure,
    "routing": routing.measure,
    "steps": vllm.measure,
    "polls": sglang_steps.measure,
    "sglang": sglang.measure,
    "product": cuda.product,
    "faults": faults.measure,
}
# These yield after each round, and their rows take turns at that: a disk's speed drifts within seconds.
IN_TURNS: dict[str, Callable[[Row, Sizes], Cases]] = {"cold": disk.cold}
WORKLOADS = [*SHARING, *ALONE, *IN_TURNS]
