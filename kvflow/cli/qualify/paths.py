"""The paths that NPU memory can take. The end that makes the calls always has its blocks on its NPU."""

from typing import NamedTuple


class Path(NamedTuple):
    what: str
    transports: tuple[str, ...] = ()  # Those of the calling engine, or none if there is no other end.
    carriers: tuple[str, ...] = ()  # What its transfers may give as their transport.
    memory: str = "device"  # The other end's.
    direct: bool = False  # Whether it promises that no byte passes through host memory.
    expandable: bool = False


_ONE_HOST = "local", "tcp"

# hixl comes after the others that share its processes, so that it cannot spoil their results.
PATHS = {
    "copy": Path("host to NPU, and back", carriers=("npu",)),
    "ipc": Path("NPU and NPU, by IPC", _ONE_HOST, ("local",), direct=True),
    # Ordinary memory would test the host's ptrace rules, which are the doctor's subject.
    "local": Path("NPU and kvflow.empty memory, staged", _ONE_HOST, ("local",), "shared"),
    "tcp": Path("NPU and NPU, staged", ("tcp",), ("tcp",)),
    "rdma": Path("NPU and NPU, staged", ("rdma",), ("rdma",)),
    # The kernel cannot pin this memory, and kvflow promises only that some transport takes it.
    "pinned": Path(
        "NPU and a pin_memory tensor", ("local", "rdma", "tcp"), ("local", "rdma", "tcp"), "pinned"
    ),
    "hixl": Path("NPU and NPU, by HIXL", ("hixl",), ("hixl",), direct=True),
    "expandable": Path("IPC of expandable segments", _ONE_HOST, ("local",), direct=True, expandable=True),
}
