"""Mooncake's Transfer Engine, whose initiator registers each block of a request as a region of its own."""

import time

from benchmarks.drivers import mooncake_engine
from benchmarks.drivers.mooncake_engine import check
from kvflow.cli.harness.timing import Timing
from kvflow.cli.harness.worker import Request


class Driver(mooncake_engine.Driver):
    async def connect(self, remote: tuple[str, int]) -> None:
        await super().connect(remote)
        if self.role == "initiator":
            check(self.engine.unregister_memory(self.address))

    def registering(self, op: str, requests: list[Request]) -> Timing:
        """Only the registrations are timed. The transfer then shows that each of them works."""
        ((local, remote),), (nbytes,) = requests, self.pool.block_nbytes.tolist()
        addresses = self.addresses(local).ravel().tolist()
        start = time.perf_counter()
        for address in addresses:
            check(self.engine.register_memory(address, nbytes))
        seconds = time.perf_counter() - start
        self.transfer(op, local, remote)
        check(self.engine.batch_unregister_memory(addresses))
        return Timing(self.nbytes_of(requests), seconds, 0, [])
