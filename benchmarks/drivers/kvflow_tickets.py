"""kvflow with the op "fetch" beside "pull". Both ends count the offers, and use the count as the key."""

import itertools
from collections.abc import Awaitable

import kvflow
from benchmarks.drivers import kvflow_engine
from kvflow.cli.harness.engine import check_transport
from kvflow.cli.harness.worker import Request


class Driver(kvflow_engine.Driver):
    async def open(self) -> tuple[str, str] | None:
        self.keys, address = map(str, itertools.count()), await super().open()
        return (address, self.engine.endpoint) if address else None

    async def connect(self, remote: tuple[str, str] | None) -> None:
        if remote is not None:
            address, self.endpoint = remote
            await super().connect(address)

    def serve(self, op: str, requests: list[Request]) -> None:
        if op == "fetch":
            for _, blocks in requests:
                self.engine.offer(self.cache.select(blocks), key=next(self.keys))

    def transfer(self, op: str, local: list[int], remote: list[int]) -> Awaitable[None]:
        return self._fetch(local) if op == "fetch" else super().transfer(op, local, remote)

    async def _fetch(self, blocks: list[int]) -> None:
        ticket = kvflow.ticket(self.endpoint, next(self.keys))
        done = await self.engine.fetch(ticket, self.cache.select(blocks))
        check_transport(done.transport, self.transport)
