"""What is measured: a row is one library on one path."""

from dataclasses import dataclass, field, replace
from typing import Self

LIMITS = "limits"  # the row of the plain C programs


@dataclass(frozen=True)
class Row:
    name: str
    driver: str  # a module in benchmarks.drivers, or "fio"
    workloads: tuple[str, ...]
    options: dict[str, str] = field(default_factory=dict)
    third_party: bool = True
    by_name_only: bool = False  # it needs hardware or an engine, or runs under a condition
    compat: bool = False  # a peer's driver, run after kvflow.compat.install()

    @property
    def base(self) -> str:
        return self.name.partition("@")[0]

    @property
    def condition(self) -> str:
        return self.name.partition("@")[2]

    @property
    def is_store(self) -> bool:
        return "store" in self.driver

    def with_options(self, **options: str) -> Self:
        return replace(self, options=self.options | options)


_TRANSFERS = ("paged", "small", "latency", "sweep", "paused", "pushes", "idle", "faults")
_FROM_ASYNCIO = (*_TRANSFERS, "concurrent", "threaded")


def _kvflow(name: str, **options: str) -> Row:
    workloads = (
        *_TRANSFERS,
        "concurrent",
        "regions",
        "blocking",
        "tickets",
        "lock",
        "memory",
        "stalls",
        "fetch",
        "reshard",
        "overlap",
        "offers",
        "beside",
        "scale",
        "link",
    )
    return Row(name, "kvflow_engine", workloads, {"loop": "uvloop", **options}, third_party=False)


def _store(name: str, **options: str) -> Row:
    workloads = "store", "lookups", "idle", "writing", "cold"
    return Row(name, "kvflow_store", workloads, {"loop": "uvloop", **options}, third_party=False)


def _fio(name: str, flags: str, **options: str) -> Row:
    return Row(name, "fio", ("cold",), {"flags": flags, **options}, third_party=False)


def _on_gpu(name: str, driver: str, *workloads: str, **options: str) -> Row:
    return Row(name, driver, workloads, {"loop": "uvloop", **options}, third_party=False, by_name_only=True)


_GPU_ROWS = (
    _on_gpu("cuda-flat", "cuda_copies", "offload", path="flat"),
    _on_gpu("kvflow-cuda", "kvflow_offload", "offload", "product"),
    _on_gpu("cuda-batch", "cuda_copies", "offload", path="batch"),
    _on_gpu("nixl-ipc", "nixl_cuda", "paged", path="ipc"),
    _on_gpu("kvflow-cuda-ipc", "kvflow_engine", "paged", "reshard", path="local", ipc="legacy,vmm"),
    _on_gpu("cuda-ipc", "cuda_copies", "paged"),
    _on_gpu("kvflow-cuda-store", "kvflow_store", "store", path="local"),
)
ON_GPU = [row.name for row in _GPU_ROWS]

_RDMA = _kvflow("kvflow-rdma", path="rdma")
# In the order in which they run: those that are compared with each other are near each other.
_ROWS = (
    Row("gloo", "gloo", (*_TRANSFERS, "barrier")),
    Row("mooncake-tcp", "mooncake_engine", _FROM_ASYNCIO),
    Row(
        "kvflow-mooncake",
        "mooncake_engine",
        ("paged", "small", "latency", "registering"),
        third_party=False,
        compat=True,
    ),
    Row("nixl-tcp", "nixl_ucx", _FROM_ASYNCIO, {"path": "tcp"}),
    Row("kvflow-datadist-tcp", "kvflow_datadist", ("paged",), {"path": "tcp"}, third_party=False),
    _kvflow("kvflow-tcp", path="tcp", encrypt="off"),
    _kvflow("kvflow-tls", path="tcp", encrypt="always"),
    Row(LIMITS, "", ("paged", "small", "latency", "sweep"), third_party=False),
    _kvflow("kvflow-shared", path="local", memory="shared"),
    _kvflow("kvflow-local", path="local"),
    Row("kvflow-datadist-local", "kvflow_datadist", ("paged",), {"path": "local"}, third_party=False),
    Row("nixl-shm", "nixl_ucx", _FROM_ASYNCIO, {"path": "shm"}),
    replace(_RDMA, workloads=(*_RDMA.workloads, "doorbells"), by_name_only=True),
    _store("kvflow-store-tcp", path="tcp"),
    _store("kvflow-store-local", path="local", memory="shared"),
    Row("kvflow-mooncake-store", "mooncake_store", ("store", "lookups"), third_party=False, compat=True),
    Row("mooncake-store", "mooncake_store", ("store", "lookups", "idle", "faults", "cold")),
    _fio("fio-uring", "--ioengine=io_uring --iodepth=8 --rw=randread"),
    _fio("fio-aio", "--ioengine=libaio --iodepth=32 --rw=read"),
    _fio("fio-threads", "--ioengine=psync --rw=read", jobs="4"),
    Row("lmcache-buffered", "lmcache_store", ("cold",), {"path": "buffered"}),
    Row("lmcache-direct", "lmcache_store", ("cold",), {"path": "direct"}),
    Row("kvflow-fleet", "", ("keys", "spread", "replay"), third_party=False),
    Row("kvflow-group", "kvflow_group", ("barrier",), {"loop": "uvloop"}, third_party=False),
    Row("kvflow-package", "", ("import",), third_party=False),
    Row("kvflow-vllm", "", ("steps",), third_party=False),
    Row("kvflow-sglang", "", ("polls",), third_party=False),
    Row("sglang-local", "", ("sglang",), {"backend": "kvflow"}, third_party=False, by_name_only=True),
    Row(
        "sglang-tcp",
        "",
        ("sglang",),
        {"backend": "kvflow", "path": "tcp"},
        third_party=False,
        by_name_only=True,
    ),
    Row("sglang-mooncake", "", ("sglang",), {"backend": "mooncake_tcp"}, by_name_only=True),
    Row("kvflow-chain", "", ("requests",), third_party=False),
    Row("kvflow-proxy", "", ("proxy",), {"flow": "pull"}, third_party=False),
    Row("kvflow-bootstrap", "", ("proxy", "routing"), {"flow": "bootstrap"}, third_party=False),
    Row("kvflow-bootstrap-x2", "", ("proxy",), {"flow": "bootstrap", "processes": "2"}, third_party=False),
    Row("sglang-router", "", ("proxy", "routing"), {"flow": "bootstrap"}),
    Row("round-robin", "", ("routing",), {"rule": "round robin"}, third_party=False),
    Row("least-calls", "", ("routing",), {"rule": "least calls"}, third_party=False),
    *_GPU_ROWS,
)
ROWS = {row.name: row for row in _ROWS}
PLAIN = [row.name for row in _ROWS if not row.by_name_only]

_OURS = ("kvflow-tcp", "kvflow-local", "kvflow-shared")
_UNDER = {
    "small-pages": (*_OURS, "nixl-shm"),
    "torch": ("kvflow-tcp", "kvflow-local"),
    "one-core": (*_OURS, "nixl-shm"),
    "quota": _OURS,
    "veth": ("kvflow-tcp", "kvflow-tls", "nixl-tcp", LIMITS),
    "delay": ("kvflow-tcp", "kvflow-tls", "nixl-tcp", LIMITS),
}
CONDITIONED = [f"{base}@{condition}" for condition, bases in _UNDER.items() for base in bases]


def _workloads_under(name: str) -> tuple[str, ...]:
    links = name.startswith("kvflow") and name.endswith("@veth")
    return "paged", "small", "latency", *(["link"] if links else [])


ROWS |= {
    name: replace(
        ROWS[name.partition("@")[0]], name=name, workloads=_workloads_under(name), by_name_only=True
    )
    for name in CONDITIONED
}
