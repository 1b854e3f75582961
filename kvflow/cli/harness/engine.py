"""The workers that use kvflow, through its public API."""

from typing import Any

import kvflow
from kvflow.cli.harness.errors import MeasurementError, NoPathError
from kvflow.cli.harness.mirror import Mirror, MirroredWorker
from kvflow.cli.harness.worker import time_collectives


def transports_for(transport: str) -> list[str]:
    return ["local", "tcp"] if transport == "local" else [transport]


class EngineWorker(MirroredWorker):
    """Both ends `register`, and then the initiator calls `use_peer`."""

    def register(self, engine: kvflow.Engine, device: str) -> None:
        self.engine, self.mirror = engine, Mirror(self.pool.memory, device)
        self.cache = engine.register_cache("pool", list(map(self.mirror.of, self.pool.tensors)), access="rw")

    async def use_peer(self, peer: kvflow.Peer, transport: str) -> None:
        self.remote_cache, self.transport = await peer.cache("pool"), transport

    async def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        if op == "pull":
            done = await self.engine.pull_blocks(self.remote_cache, self.cache, remote, local)
        else:
            done = await self.engine.push_blocks(self.cache, self.remote_cache, local, remote)
        self.carried_by(done.transport)

    def carried_by(self, transport: str) -> None:
        check_transport(transport, self.transport)


class StoreWorker(EngineWorker):
    """Pushes blocks into `store` and pulls them from it, each as one value."""

    store: kvflow.Store

    async def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        keys = self._keys = [str(key) for key in remote]
        if op == "push":
            right = set(await self.store.put_blocks(keys, self.cache, local)) == {"stored"}
        else:
            right = all(await self.store.get_blocks(keys, self.cache, local))
        if not right:
            raise MeasurementError(f"the store's {op} failed for some keys")

    async def clear(self) -> None:
        await self.store.remove(self._keys, layouts=[self.cache.layout])


class Rank:
    """One member of a `kvflow.Group`, which takes the `options`."""

    def __init__(self, rank: int, size: int, options: dict[str, Any] | None = None) -> None:
        self._rank, self._size, self._options = rank, size, options or {}

    def ready(self) -> None:
        """The reply shows that the process has started."""

    async def join(self, host: str, port: int, timeout: float | None = None) -> None:
        self._group = kvflow.Group((host, port), rank=self._rank, size=self._size, **self._options)
        await self._group.start(timeout=timeout)

    async def collectives(self, rounds: int) -> dict[str, list[float]]:
        return await time_collectives(self._group, self._rank, self._size, rounds)


def check_transport(used: str, expected: str) -> None:
    """A fallback's figures must not be reported as those of the transport that was asked for."""
    if used != expected:
        raise NoPathError(f"these two processes fall back to {used}, and do not use {expected}")
