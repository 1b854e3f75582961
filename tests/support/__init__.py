"""The test harness; docs/testing.md describes it.

The folders of tests/ use `lab`, `pair` and `fleet` from conftest.py. By default a case has ordinary memory
and 1 KiB blocks; marks.py changes that. `ports.holding_a_port` stands in for `Lab.silent_address` where there
is no lab.
"""

from .child import LOOPS, Child, warm_up
from .lab import Lab, Pair
from .marks import (
    LARGE,
    SMALL,
    any_transport,
    both_sizes,
    both_ways,
    both_wires,
    every_backend,
    every_path,
    host_paths,
    local_only,
    on_devices,
    on_gpu,
    on_npu,
    plain_tcp_only,
    rdma_only,
    tcp_only,
)
from .model import Rank, Spec
from .pool import FAR, NEAR, REUSED, TORN, Pool, moved, noise
from .relay import Relay
from .side import Side
from .waiting import WAIT_TIMEOUT, eventually, outcome, require, started, still_pending

__all__ = [
    "FAR",
    "LARGE",
    "LOOPS",
    "NEAR",
    "REUSED",
    "SMALL",
    "TORN",
    "WAIT_TIMEOUT",
    "Child",
    "Lab",
    "Pair",
    "Pool",
    "Rank",
    "Relay",
    "Side",
    "Spec",
    "any_transport",
    "both_sizes",
    "both_ways",
    "both_wires",
    "eventually",
    "every_backend",
    "every_path",
    "host_paths",
    "local_only",
    "moved",
    "noise",
    "on_devices",
    "on_gpu",
    "on_npu",
    "outcome",
    "plain_tcp_only",
    "rdma_only",
    "require",
    "started",
    "still_pending",
    "tcp_only",
    "warm_up",
]
