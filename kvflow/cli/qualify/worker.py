"""What the calling end does with its blocks, beyond what `kvflow bench` does."""

import asyncio
import random
import time
from contextlib import suppress
from statistics import median

import kvflow
from kvflow.cli.harness.engine import EngineWorker
from kvflow.cli.harness.errors import MeasurementError
from kvflow.cli.harness.pool import BlockPool, ordinary_memory
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.worker import Worker

# No event says that a write will never come, so this is how long one is watched for, at least.
_WATCH_SECONDS = 0.2


class QualifyingWorker(EngineWorker):
    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self.carriers: set[str] = set()

    def carried_by(self, transport: str) -> None:
        """A fallback is no reason to stop: its bytes are checked too, and the report names it."""
        self.carriers.add(transport)

    async def copies(self, geometry: Geometry, rounds: int) -> list[float]:
        """GB/s from ordinary host memory to the device, and back. One more round comes first, to warm up."""
        host, rng = BlockPool(ordinary_memory(geometry.pool_nbytes), geometry), random.Random()
        on_host = self.engine.register_cache("host", host.tensors)
        ends: list[tuple[Worker, kvflow.Cache]] = [(Worker(host), on_host), (self, self.cache)]
        speeds = []
        for (source, src), (sink, dst) in ends, ends[::-1]:
            copies = []
            for _ in range(rounds + 1):
                src_blocks, dst_blocks = (rng.sample(range(geometry.blocks), geometry.moved) for _ in "sd")
                source.fill(src_blocks, seed := rng.getrandbits(63))
                copies.append(await self.engine.copy_blocks(src, dst, src_blocks, dst_blocks))
                self.carried_by(copies[-1].transport)
                sink.verify(dst_blocks, seed)
            speeds.append(median(copy.nbytes / copy.seconds / 1e9 for copy in copies[1:]))
        return speeds

    async def cancel_pull(self, local: list[int], remote: list[int], after: float, usual: float) -> bool:
        """Cancel a pull `after` so many of its `usual` seconds, and raise if the device changes afterwards.

        Gives False if the pull had finished by then.
        """
        assert self.mirror
        self.mirror.prepare_snapshot()
        pull = asyncio.create_task(self.transfer("pull", local, remote))
        await asyncio.sleep(0)
        until = time.perf_counter() + after
        while time.perf_counter() < until:  # The loop's timers are too coarse for a pull this short.
            await asyncio.sleep(0)
        pull.cancel()
        with suppress(asyncio.CancelledError):
            await pull
        self.mirror.take_snapshot()
        await asyncio.sleep(_WATCH_SECONDS + 2 * usual)
        if not self.mirror.matches_snapshot():
            raise MeasurementError("a pull wrote to its destination after it had been cancelled")
        return pull.cancelled()
