"""kvflow through its public API, with no tuning."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvflow
from benchmarks.drivers.base import BaseDriver, Options, Styles
from kvflow import Engine  # loaded now, before any ticker or gauge starts: `import` is what times that
from kvflow.cli.harness.engine import EngineWorker, transports_for
from kvflow.cli.harness.errors import NoPathError
from kvflow.cli.harness.sizes import Geometry


def check_unstaged(engine: Engine, options: Options) -> None:
    """For the source of a row with CUDA IPC. Staging also counts as `local`, and is far slower."""
    if "ipc" in options and (nbytes := engine.stats()["packed_nbytes"]):
        raise NoPathError(f"{nbytes:,} bytes went through host memory, and not by CUDA IPC")


class Driver(EngineWorker, BaseDriver):
    @classmethod
    def allocate(cls, nbytes: int, options: Options) -> NDArray[np.uint8]:
        if options.get("memory") != "shared":
            return super().allocate(nbytes, options)
        return np.asarray(kvflow.empty((nbytes,), np.uint8))

    @property
    def device(self) -> str:
        return self.options.get("device", "cpu")

    async def open(self) -> str | None:
        listen = f"{self.options.get('host', '127.0.0.1')}:0" if self.role == "target" else None
        self.register(await self.new_engine(listen).start(), self.device)
        return self.engine.address

    def new_engine(self, listen: str | None) -> Engine:
        # A "host" is in a private network that holds only the two ends.
        transports = transports_for(self.options["path"])
        return Engine(
            listen=listen,
            transports=transports,
            insecure="host" in self.options,
            encrypt=self.options.get("encrypt"),
        )

    async def connect(self, remote: str | None) -> None:
        if remote is not None:
            self.peer_address, self.peer = remote, await self.engine.link(remote)
            await self.look_up()

    async def reshape(self, geometry: Geometry) -> None:
        await super().reshape(geometry)
        await self.engine.unregister(self.cache)
        self.register(self.engine, self.device)

    async def look_up(self) -> None:
        await self.use_peer(self.peer, self.options["path"])

    def fill(self, blocks: list[int], seed: int) -> None:
        super().fill(blocks, seed)
        if self.mirror:
            check_unstaged(self.engine, self.options)

    def styles(self) -> Styles:
        return {"on the loop": self.transfer}

    def stats(self) -> dict[str, int]:
        return self.engine.stats()

    def time_lock(self) -> None:
        self._core().time_lock()

    def lock_seconds(self) -> float:
        return self._core().lock_seconds

    def _core(self) -> Any:
        """The only use of the engine's insides: the lock's clock is not public."""
        return self.engine._running().core
