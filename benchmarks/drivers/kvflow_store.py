"""kvflow's store: each block is one value. The target is the node, and hosts the registry."""

import kvflow
from benchmarks.drivers.base import BaseDriver
from benchmarks.drivers.kvflow_engine import Driver as EngineDriver
from benchmarks.drivers.kvflow_engine import transports
from kvflow.cli.bench.mirror import Mirror


class Driver(BaseDriver):
    allocate = EngineDriver.allocate

    async def open(self) -> str | None:
        if self.role != "target":
            return None
        self.registry = await kvflow.Registry("127.0.0.1:0").__aenter__()
        await self._join(self.registry.url, "512MiB")
        return self.registry.url

    async def connect(self, remote: str | None) -> None:
        if remote is not None:
            await self._join(remote, 0)
            self.mirror = Mirror(self.pool.memory, self.options.get("device", "cpu"))
            self.cache = self.engine.register_cache("pool", list(map(self.mirror.of, self.pool.tensors)))
            self.keys: list[str] = []

    async def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        keys = self.keys = [str(key) for key in remote]
        if op == "push":
            right = set(await self.store.put_blocks(keys, self.cache, local)) == {"stored"}
        elif op == "pull":
            right = all(await self.store.get_blocks(keys, self.cache, local))
        else:
            right = await self.store.match_prefix(keys, [self.cache.layout]) == len(keys)
        if not right:
            raise RuntimeError(f"{op} failed for some keys")

    def upload(self) -> None:
        self.mirror.upload()

    def download(self) -> None:
        self.mirror.download()

    async def clear(self) -> None:
        await self.store.remove(self.keys, layouts=[self.cache.layout])

    async def _join(self, registry: str, capacity: int | str) -> None:
        self.engine = await kvflow.Engine(
            listen="127.0.0.1:0", registry=registry, transports=transports(self.options)
        ).start()
        self.store = await kvflow.Store(self.engine, namespace="benchmark", capacity=capacity).start()
