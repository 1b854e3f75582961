"""Decorators that widen or narrow the cases a test runs in."""

import pytest

# Block sizes that put a transfer of a few blocks on either side of the 64 KiB inline limit.
SMALL = 1024
LARGE = 128 * 1024

TLS = pytest.param("tcp", id="tls", marks=[pytest.mark.encrypted, pytest.mark.heavy])
tcp_only = pytest.mark.parametrize("transport", ["tcp", TLS])
plain_tcp_only = pytest.mark.parametrize("transport", ["tcp"])
local_only = pytest.mark.parametrize("transport", ["local"])
rdma_only = pytest.mark.parametrize("transport", ["rdma"])
both_wires = pytest.mark.parametrize("transport", ["tcp", "local"])
any_transport = pytest.mark.parametrize("transport", [None], ids=["any"])

# A path is a transport and a memory, which is one kind for both sides, or "near/far".
# These are the ones that each back end moves by itself, with no staging on the host.
BACKEND_PATHS = {
    "tcp": [("tcp", "ordinary")],
    "local": [("local", "ordinary"), ("local", "shared")],
    "rdma": [("rdma", "ordinary")],
    "ipc": [("local", "npu/npu"), ("local", "cuda/cuda")],
    "hixl": [("hixl", "npu/npu")],
}
_DIRECT_PATHS = [path for paths in BACKEND_PATHS.values() for path in paths]
HOST_PATHS = [path for path in _DIRECT_PATHS if "/" not in path[1]]
STAGED_PATHS = [
    ("tcp", "npu/npu"),
    pytest.param("tcp", "host/npu", marks=pytest.mark.heavy),
    pytest.param("local", "npu/host", marks=pytest.mark.heavy),
    pytest.param("tcp", "npu/host", marks=pytest.mark.heavy),
    pytest.param("local", "host/npu", marks=pytest.mark.heavy),
    pytest.param("local", "npu_keyless/npu_keyless", marks=pytest.mark.heavy),
    ("rdma", "npu/npu"),
    pytest.param("tcp", "npu/npu", id="tls-npu/npu", marks=[pytest.mark.encrypted, pytest.mark.heavy]),
    pytest.param("tcp", "cuda/cuda", marks=pytest.mark.heavy),
    pytest.param("local", "cuda/host", marks=pytest.mark.heavy),
]
_MAPPED_PATH = pytest.param("local", "cuda_vmm/cuda_vmm", marks=pytest.mark.heavy)
IPC_PATHS = BACKEND_PATHS["ipc"]
_TLS_PATH = pytest.param("tcp", "ordinary", id="tls-ordinary", marks=pytest.mark.encrypted)
host_paths = pytest.mark.parametrize(("transport", "memory"), [*HOST_PATHS, _TLS_PATH])
# The device layer is shared, so the quick suite takes it through most of these on one vendor only.
_MARKED = [pytest.param(*path, marks=[pytest.mark.heavy] * ("cuda" in path[1])) for path in _DIRECT_PATHS]
every_path = pytest.mark.parametrize(("transport", "memory"), [*_MARKED, _TLS_PATH, *STAGED_PATHS])
every_backend = pytest.mark.parametrize(("transport", "memory"), [*_DIRECT_PATHS, _TLS_PATH, _MAPPED_PATH])

on_npu = pytest.mark.parametrize("memory", ["npu"])
on_gpu = pytest.mark.parametrize("memory", ["cuda"])
on_devices = pytest.mark.parametrize("memory", ["npu", pytest.param("cuda", marks=pytest.mark.heavy)])
both_sizes = pytest.mark.parametrize("block_nbytes", [SMALL, LARGE], ids=["small", "large"])
both_ways = pytest.mark.parametrize("way", ["pull", "push"])
