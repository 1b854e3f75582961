"""What is measured: a row is one library on one path."""

from dataclasses import dataclass, field, replace
from typing import Self

LIMITS = "limits"  # plain C programs, so not a Row


@dataclass(frozen=True)
class Row:
    name: str
    driver: str  # a module in benchmarks.drivers
    workloads: tuple[str, ...]
    options: dict[str, str] = field(default_factory=dict)
    third_party: bool = True
    by_name_only: bool = False  # it needs hardware
    compat: bool = False  # a peer's driver, run after kvflow.compat.install()

    def with_options(self, **options: str) -> Self:
        return replace(self, options=self.options | options)


_TRANSFERS = ("paged", "small", "latency", "idle", "faults")


def _kvflow(name: str, **options: str) -> Row:
    workloads = (
        *_TRANSFERS,
        "concurrent",
        "regions",
        "memory",
        "stalls",
        "fetch",
        "reshard",
        "overlap",
        "offers",
    )
    return Row(name, "kvflow_engine", workloads, {"loop": "uvloop", **options}, third_party=False)


_RDMA = _kvflow("kvflow-rdma", path="rdma")
ROWS = {
    row.name: row
    for row in (
        _kvflow("kvflow-tcp", path="tcp"),
        _kvflow("kvflow-local", path="local"),
        _kvflow("kvflow-shared", path="local", memory="shared"),
        Row(
            "kvflow-store-tcp",
            "kvflow_store",
            ("store", "lookups"),
            {"loop": "uvloop", "path": "tcp"},
            third_party=False,
        ),
        Row(
            "kvflow-store-local",
            "kvflow_store",
            ("store", "lookups"),
            {"loop": "uvloop", "path": "local"},
            third_party=False,
        ),
        Row("kvflow-fleet", "", ("keys", "spread"), third_party=False),
        Row("kvflow-group", "kvflow_group", ("barrier",), {"loop": "uvloop"}, third_party=False),
        Row(
            "kvflow-mooncake",
            "mooncake_engine",
            ("paged", "small", "latency"),
            third_party=False,
            compat=True,
        ),
        Row("kvflow-mooncake-store", "mooncake_store", ("store", "lookups"), third_party=False, compat=True),
        Row("kvflow-datadist-tcp", "kvflow_datadist", ("paged",), {"path": "tcp"}, third_party=False),
        Row("kvflow-datadist-local", "kvflow_datadist", ("paged",), {"path": "local"}, third_party=False),
        Row("kvflow-chain", "", ("requests",), third_party=False),
        Row("kvflow-proxy", "", ("proxy",), {"flow": "pull"}, third_party=False),
        Row("kvflow-bootstrap", "", ("proxy",), {"flow": "bootstrap"}, third_party=False),
        replace(_RDMA, workloads=(*_RDMA.workloads, "doorbells"), by_name_only=True),
        Row("nixl-tcp", "nixl_ucx", (*_TRANSFERS, "concurrent"), {"path": "tcp"}),
        Row("nixl-shm", "nixl_ucx", (*_TRANSFERS, "concurrent"), {"path": "shm"}),
        Row("mooncake-tcp", "mooncake_engine", (*_TRANSFERS, "concurrent")),
        Row("mooncake-store", "mooncake_store", ("store", "lookups", "faults")),
        Row("gloo", "gloo", (*_TRANSFERS, "barrier")),
        Row("sglang-router", "", ("proxy",), {"flow": "bootstrap"}),
    )
}
