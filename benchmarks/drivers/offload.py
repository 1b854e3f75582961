"""A pool in pinned host memory and one like it on a GPU, in one process, and checked copies between them."""

import ctypes
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.drivers.base import Options
from kvflow.cli.harness.gpu import Allocation, Gpu
from kvflow.cli.harness.mirror import Mirror, MirroredWorker
from kvflow.cli.harness.pool import BlockPool, ordinary_memory
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import Timing, cpu_seconds
from kvflow.cli.harness.worker import Worker

WAYS = TO_DEVICE, TO_HOST = "to device", "to host"


class BaseOffload:
    """A subclass defines `copy` and `tasks`. Its module names it `Offload`."""

    def __init__(self, geometry: Geometry, options: Options) -> None:
        self.geometry, self.options, self.gpu = geometry, options, Gpu(options["device"])
        self._rng = random.Random(0)
        self._pinned = Allocation(self.gpu, geometry.pool_nbytes, pinned=True)
        pinned = (ctypes.c_uint8 * geometry.pool_nbytes).from_address(self._pinned.address)
        self.host = Worker(BlockPool(np.frombuffer(pinned, np.uint8), geometry))
        self.device = MirroredWorker(BlockPool(ordinary_memory(geometry.pool_nbytes), geometry))
        self.device.mirror = Mirror(self.device.pool.memory, options["device"])

    async def open(self) -> None:
        """Start the library."""

    async def copy(self, way: str, src: list[int], dst: list[int]) -> None:
        """Copy those blocks of every tensor, ending once the bytes are in the destination."""
        raise NotImplementedError

    def tasks(self) -> int:
        """The launches and copies that the driver has been given so far."""
        raise NotImplementedError

    @contextmanager
    def checked(self, way: str) -> Iterator[tuple[list[int], list[int]]]:
        """Fill random blocks with a new pattern, give them and where they go, then check every byte."""
        source, sink = (self.host, self.device) if way == TO_DEVICE else (self.device, self.host)
        src, dst = (self._rng.sample(range(self.geometry.blocks), self.geometry.moved) for _ in range(2))
        source.fill(src, seed := self._rng.getrandbits(63))
        yield src, dst
        sink.verify(dst, seed)

    async def round(self, way: str) -> Timing:
        with self.checked(way) as blocks:
            cpu, start = cpu_seconds(self.host.pids), time.perf_counter()
            await self.copy(way, *blocks)
            seconds, cpu = time.perf_counter() - start, cpu_seconds(self.host.pids) - cpu
        return Timing(self.geometry.moved_nbytes, seconds, cpu, [])
