"""kvflow through `read` and `write`, on a pool of one tensor."""

import kvflow
from benchmarks.drivers import kvflow_engine
from kvflow.cli.harness.engine import check_transport
from kvflow.cli.harness.mirror import Mirror


class Driver(kvflow_engine.Driver):
    def register(self, engine: kvflow.Engine, device: str) -> None:
        self.engine, self.mirror = engine, Mirror(self.pool.memory, device)
        self.region = engine.register_region("pool", self.mirror.of(self.pool.memory), access="rw")
        (self.span_nbytes,) = self.pool.block_nbytes.tolist()

    async def look_up(self) -> None:
        self.remote_region, self.transport = await self.peer.region("pool"), self.options["path"]

    async def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        (ours,), (theirs,), nbytes = local, remote, self.span_nbytes
        if op == "pull":
            spans = [(theirs * nbytes, ours * nbytes, nbytes)]
            done = await self.engine.read(self.remote_region, self.region, spans)
        else:
            spans = [(ours * nbytes, theirs * nbytes, nbytes)]
            done = await self.engine.write(self.region, self.remote_region, spans)
        check_transport(done.transport, self.transport)
