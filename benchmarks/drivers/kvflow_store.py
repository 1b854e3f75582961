"""kvflow's store: each block is one value. The target is the node, and hosts the registry."""

from collections.abc import Awaitable
from typing import Any

import kvflow
from benchmarks.drivers import kvflow_engine
from kvflow.cli.harness.engine import StoreWorker, transports_for


class Driver(StoreWorker, kvflow_engine.Driver):
    async def open(self) -> str | None:
        if self.role != "target":
            return None
        self.registry = await kvflow.Registry("127.0.0.1:0").__aenter__()
        await self._join(self.registry.url)
        return self.registry.url

    async def connect(self, remote: str | None) -> None:
        if remote is not None:
            await self._join(remote)
            self.register(self.engine, self.device)

    def transfer(self, op: str, local: list[int], remote: list[int]) -> Awaitable[None]:
        return self._match(remote) if op == "match" else super().transfer(op, local, remote)

    def is_written(self, keys: list[int]) -> bool:
        return not self.node_stats().get("disk_unwritten_nbytes")

    async def empty_memory(self, keys: list[int]) -> None:
        """The client starts again too, so that it knows the new node before its next call."""
        await self.store.close()
        await self._start_store()

    def node_stats(self) -> dict[str, int]:
        return self.store.stats()

    async def _match(self, keys: list[int]) -> None:
        if await self.store.match_prefix([str(key) for key in keys], [self.cache.layout]) != len(keys):
            raise RuntimeError("some keys are missing")

    async def _join(self, registry: str) -> None:
        self.engine = await kvflow.Engine(
            listen="127.0.0.1:0", registry=registry, transports=transports_for(self.options["path"])
        ).start()
        await self._start_store()

    async def _start_store(self) -> None:
        node: dict[str, Any] = {"capacity": "512MiB"} if self.role == "target" else {}
        if node and "folder" in self.options:
            node |= {"disk": self.options["folder"], "disk_capacity": int(self.options["disk_capacity"])}
        self.store = await kvflow.Store(self.engine, namespace="benchmark", **node).start()
