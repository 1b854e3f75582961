"""Opens and closes a member's native node, and asks it what only its own member needs."""

import array
import contextlib
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from .._util.threads import in_thread
from ..engine.lowlevel import LowLevel, Storage
from ..errors import KVFlowError
from ..memory.shared import empty
from ..metrics import Reading
from . import wire
from .options import NodeOptions
from .placement import Member
from .session import addressed
from .wire import Array, Verb

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
# For a disk that has stopped answering.
_CLOSE_TIMEOUT = 5

# Each metric's name and labels, by the name of its count.
_GAUGES = {
    "keys": ("node_keys",),
    "used_nbytes": ("node_used_bytes",),
    "capacity_nbytes": ("node_capacity_bytes",),
    "index_nbytes": ("node_index_bytes",),
    "disk_used_nbytes": ("node_disk_used_bytes",),
    "disk_capacity_nbytes": ("node_disk_capacity_bytes",),
    "disk_unwritten_nbytes": ("node_disk_unwritten_bytes",),
}
_COUNTERS = {
    "evictions": ("node_evictions",),
    "has_hits": ("node_lookups", "has", "hit"),
    "has_misses": ("node_lookups", "has", "miss"),
    "read_hits": ("node_lookups", "read", "hit"),
    "read_misses": ("node_lookups", "read", "miss"),
    "disk_written_nbytes": ("node_disk_bytes", "written"),
    "disk_read_nbytes": ("node_disk_bytes", "read"),
    "disk_skipped_nbytes": ("node_disk_bytes", "skipped"),
    "disk_write_errors": ("node_disk_failures", "write"),
    "disk_read_errors": ("node_disk_failures", "read"),
    "disk_checksum_errors": ("node_disk_failures", "checksum"),
    "disk_timeouts": ("node_disk_failures", "timeout"),
}


class Node:
    def __init__(self, lowlevel: LowLevel, options: NodeOptions, memory: Any, storage: Storage) -> None:
        self._lowlevel, self._storage, self._name = lowlevel, storage, secrets.randbits(64)
        self.member = Member(
            f"{self._name:x}",
            f"{storage.identity or self._name:x}",
            lowlevel.incarnation,
            lowlevel.engine.address,
            _BOOT_ID,
            options.capacity,
            options.disk_capacity,
        )
        self._behind, self.paused, self._leaving = True, False, False
        self._absence_ends, self._listed = 0.0, b""
        self._grant = lowlevel.open_node(self._name, storage, memory, len(memory) // wire.GRANULE)
        lowlevel.metric_set.probes.append(self._readings)

    @classmethod
    async def open(cls, lowlevel: LowLevel, options: NodeOptions) -> Self:
        def prepare() -> tuple[Any, Storage]:
            storage = Storage(
                options.capacity, options.folders, options.disk_capacity, options.disk_write_rate
            )
            try:
                storage.set_memory(memory := empty(options.capacity, "uint8"))
            except BaseException:
                storage.close(_CLOSE_TIMEOUT)
                raise
            return memory, storage

        # Committing gigabytes takes seconds, and so may reading a disk's indexes.
        return cls(lowlevel, options, *await in_thread("kvflow-allocate", prepare))

    async def close(self) -> None:
        metric_set = self._lowlevel.metric_set
        metric_set.probes.remove(self._readings)
        for metric, labels, (count,) in self._readings(_COUNTERS):
            metric_set.count(metric, *labels, by=count)
        try:
            await self._lowlevel.close_node(self._name, self._grant)
        finally:
            await in_thread("kvflow-allocate", lambda: self._storage.close(_CLOSE_TIMEOUT))

    def ask(self, verb: Verb, numbers: tuple[float, ...] = (), *arrays: Array | bytes) -> bytes:
        return self._lowlevel.ask_own_node(addressed(self.member, wire.request(verb, numbers, *arrays)))

    def set_behind(self, behind: bool) -> None:
        """Whether it may have missed removals. If it has values too, it answers only removals meanwhile."""
        self._behind = behind
        self.pause(behind and (self.paused or self.stats()["keys"] > 0))

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self._send_state()

    def refuse_values(self) -> None:
        self._leaving = True
        self._send_state()

    def note_fleet(self, members: Iterable[Member], absence: float) -> None:
        """It takes copies only from `members`. For `absence`, it says that a node with a disk is away."""
        self._listed = array.array("Q", sorted(member.id for member in members)).tobytes()
        self._absence_ends = time.monotonic() + absence
        self._send_state()

    def stats(self) -> dict[str, int]:
        return self._lowlevel.node_stats(self._name)

    def _send_state(self) -> None:
        if self._lowlevel.usable:
            absence = self._absence_ends - time.monotonic()
            self.ask(Verb.SET_STATE, (self._behind, self.paused, self._leaving, absence), self._listed)

    def _readings(self, metrics: dict[str, tuple[str, ...]] = _GAUGES | _COUNTERS) -> Iterator[Reading]:
        with contextlib.suppress(KVFlowError):  # A scrape may have begun before the node closed.
            for name, count in self.stats().items():
                if metric := metrics.get(name):
                    yield metric[0], metric[1:], [count]
