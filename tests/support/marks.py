"""Decorators that widen or narrow the cases a test runs in."""

import pytest

# Block sizes that put a transfer of a few blocks on either side of the 64 KiB eager limit.
SMALL = 1024
LARGE = 128 * 1024

tcp_only = pytest.mark.parametrize("transport", ["tcp"])
local_only = pytest.mark.parametrize("transport", ["local"])
rdma_only = pytest.mark.parametrize("transport", ["rdma"])
any_transport = pytest.mark.parametrize("transport", [None], ids=["any"])
every_path = pytest.mark.parametrize(
    ("transport", "memory"),
    [("tcp", "ordinary"), ("local", "ordinary"), ("local", "shared"), ("rdma", "ordinary")],
)
both_sizes = pytest.mark.parametrize("block_nbytes", [SMALL, LARGE], ids=["small", "large"])
both_ways = pytest.mark.parametrize("way", ["pull", "push"])
