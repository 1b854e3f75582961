"""kvflow through its public API, with no tuning."""

import itertools

import numpy as np
from numpy.typing import NDArray

import kvflow
from benchmarks.drivers.base import BaseDriver, Options, Styles
from kvflow import Engine  # loaded now, before any ticker or gauge starts: `import` is what times that
from kvflow.cli.bench.mirror import Mirror


def transports(options: Options) -> list[str]:
    return [options["path"]] if options["path"] in ("tcp", "rdma") else ["local", "tcp"]


class Driver(BaseDriver):
    @classmethod
    def allocate(cls, nbytes: int, options: Options) -> NDArray[np.uint8]:
        if options.get("memory") != "shared":
            return super().allocate(nbytes, options)
        return np.asarray(kvflow.empty((nbytes,), np.uint8))

    async def open(self) -> tuple[str | None, str] | None:
        self.keys = map(str, itertools.count())
        self.path = self.options["path"]
        self.by_region = self.options.get("workload") == "regions"
        listen = f"{self.options.get('host', '127.0.0.1')}:0" if self.role == "target" else None
        self.engine = await self.new_engine(listen).start()
        self._register()
        return (self.engine.address, self.engine.endpoint) if self.role == "target" else None

    def new_engine(self, listen: str | None) -> Engine:
        # A "host" is in a private network that holds only the two ends.
        return Engine(listen=listen, transports=transports(self.options), insecure="host" in self.options)

    async def connect(self, remote: tuple[str, str] | None) -> None:
        if remote is not None:
            self.address, self.endpoint = remote
            self.peer = await self.engine.link(self.address)
            await self.look_up()

    async def recut(self) -> None:
        await self.engine.unregister(self.region if self.by_region else self.cache)
        self._register()

    async def look_up(self) -> None:
        if self.by_region:
            self.remote_region = await self.peer.region("pool")
        else:
            self.remote_cache = await self.peer.cache("pool")

    def _register(self) -> None:
        self.mirror = Mirror(self.pool.memory, self.options.get("device", "cpu"))
        if self.by_region:
            (tensor,) = self.pool.tensors
            self.span_nbytes = tensor.shape[1]
            self.region = self.engine.register_region("pool", self.mirror.of(self.pool.memory), access="rw")
        else:
            self.cache = self.engine.register_cache(
                "pool", list(map(self.mirror.of, self.pool.tensors)), access="rw"
            )

    async def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        if self.by_region:
            (ours,), (theirs,), nbytes = local, remote, self.span_nbytes
            if op == "pull":
                spans = [(theirs * nbytes, ours * nbytes, nbytes)]
                done = await self.engine.read(self.remote_region, self.region, spans)
            else:
                spans = [(ours * nbytes, theirs * nbytes, nbytes)]
                done = await self.engine.write(self.region, self.remote_region, spans)
        elif op == "fetch":
            done = await self.engine.fetch(
                kvflow.ticket(self.endpoint, next(self.keys)), self.cache.select(local)
            )
        elif op == "pull":
            done = await self.engine.pull_blocks(self.remote_cache, self.cache, remote, local)
        else:
            done = await self.engine.push_blocks(self.cache, self.remote_cache, local, remote)
        self.check(done)

    def check(self, done: kvflow.Transfer) -> None:
        if done.transport != self.path:  # a fallback must not pass for the row's transport
            raise RuntimeError(f"the bytes moved over {done.transport}, not {self.path}")

    def serve(self, op: str, local: list[int]) -> None:
        if op == "fetch":
            self.engine.offer(self.cache.select(local), key=next(self.keys))

    def upload(self) -> None:
        self.mirror.upload()

    def download(self) -> None:
        self.mirror.download()

    def stats(self) -> dict[str, int]:
        return self.engine.stats()

    def styles(self) -> Styles:
        return {"on the loop": self.transfer}
