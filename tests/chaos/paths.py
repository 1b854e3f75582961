"""Who is in the fleet, and what memory and transports each has."""

from typing import NamedTuple

from ..support.memory import is_on_device

PREFILLS = ["prefill-0", "prefill-1", "prefill-2"]
DECODES = ["decode-0", "decode-1", "decode-2"]
STORES = ["store-0", "store-1", "store-2"]
WITH_DISKS = STORES[:2]
REGISTRY = "registry"


def survives(name):
    """These are frozen and cut off like the others, but never killed, so they show what grows."""
    return name.endswith("-0")


class Outfit(NamedTuple):
    transports: tuple[str, ...]
    memory: str
    encrypt: bool = True  # A link is plain only if neither end has this.


class Path(NamedTuple):
    outfits: list[Outfit]  # Members take them in turn, and a restarted one takes the next.
    transports: list[str]  # Those that must carry bytes.
    sizes: tuple[str, ...] = ("small", "medium", "large")
    members: tuple[str, ...] = (*PREFILLS, *DECODES, *STORES)
    capacity: str = "2MiB"  # Of each store node.
    disk_capacity: str = "4MiB"
    pace: int = 1  # Stretches every time.
    partitions: bool = True

    @property
    def has_accelerators(self):
        return any(is_on_device(outfit.memory) for outfit in self.outfits)

    @property
    def has_devices(self):
        return self.has_accelerators or "rdma" in self.transports

    @property
    def restarted_nodes(self):
        return [name for name in STORES if name in self.members and not survives(name)]

    def peers_of(self, name):
        others = DECODES if name in PREFILLS else PREFILLS if name in DECODES else []
        return [other for other in others if other in self.members]


_TCP, _EITHER = ("tcp",), ("local", "tcp")

PATHS = {
    "tcp": Path([Outfit(_TCP, "ordinary", encrypt) for encrypt in (True, False, False)], ["tcp"]),
    "local": Path([Outfit(("local",), "ordinary")], ["local"]),
    "shared": Path([Outfit(("local",), "shared")], ["local"]),
    "npu": Path([Outfit(_EITHER, "npu"), Outfit(_EITHER, "npu"), Outfit(_TCP, "npu")], ["local", "tcp"]),
    "cuda": Path(
        [Outfit(_EITHER, "cuda"), Outfit(_EITHER, "cuda_vmm"), Outfit(_TCP, "cuda")], ["local", "tcp"]
    ),
    "hixl": Path([Outfit(("hixl", "tcp"), "npu")], ["hixl", "tcp"]),
    "mixed": Path(
        [
            Outfit(_EITHER, "npu"),
            Outfit(_EITHER, "shared"),
            Outfit(_TCP, "ordinary"),
            Outfit(_EITHER, "ordinary"),
            Outfit(_EITHER, "npu"),
            Outfit(_TCP, "shared"),
            Outfit(_EITHER, "shared"),
        ],
        ["local", "tcp"],
    ),
    "every-stand-in": Path(
        [
            Outfit(("hixl", "tcp"), "npu"),
            Outfit(_EITHER, "cuda"),
            Outfit(_TCP, "npu"),
            Outfit(("hixl", "tcp"), "npu"),
            Outfit(_EITHER, "cuda_vmm"),
            Outfit(_EITHER, "npu"),
            Outfit(_TCP, "ordinary"),
        ],
        ["local", "hixl", "tcp"],
    ),
    # The guest is emulated, has no nftables, and keeps Soft-RoCE's packets in its first network namespace.
    "rdma": Path(
        [Outfit(("rdma",), "ordinary")],
        ["rdma"],
        sizes=("small", "medium"),
        members=("prefill-0", "decode-0", "decode-1", "store-0"),
        capacity="256KiB",
        pace=3,
        partitions=False,
    ),
}
