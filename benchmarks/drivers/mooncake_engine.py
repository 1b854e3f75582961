"""Mooncake Transfer Engine over TCP: one batch call for each request."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.drivers.base import BaseDriver, Styles


def tune() -> None:
    """Call before importing Mooncake."""
    os.environ.setdefault("MC_TCP_BIND_ADDRESS", "127.0.0.1")
    os.environ.setdefault("MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER", "65535")  # else batches this large fail


class Driver(BaseDriver):
    async def open(self) -> tuple[str, int]:
        tune()
        from mooncake.engine import TransferEngine

        engine = self.engine = TransferEngine()
        check(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        check(engine.register_memory(self.address, self.nbytes))
        self.blocking = {"pull": engine.batch_transfer_sync_read, "push": engine.batch_transfer_sync_write}
        self.submit = {"pull": engine.batch_transfer_async_read, "push": engine.batch_transfer_async_write}
        self.waiter = ThreadPoolExecutor(1)
        return f"127.0.0.1:{engine.get_rpc_port()}", self.address

    async def connect(self, remote: tuple[str, int]) -> None:
        self.partner, self.base = remote

    def transfer(self, op: str, local: list[int], remote: list[int]) -> None:
        check(self.blocking[op](*self._batch(local, remote)))

    def styles(self) -> Styles:
        return {"on the loop": self._transfer_on_loop, **super().styles()}

    async def _transfer_on_loop(self, op: str, local: list[int], remote: list[int]) -> None:
        batch = self.submit[op](*self._batch(local, remote))
        if not batch:
            raise RuntimeError("Mooncake refused the batch")
        # A batch cannot be polled, only waited for, and that call spins: one thread makes it.
        loop = asyncio.get_running_loop()
        check(await loop.run_in_executor(self.waiter, self.engine.get_batch_transfer_status, [batch]))

    def _batch(self, local: list[int], remote: list[int]) -> tuple[str, list[int], list[int], list[int]]:
        ours = self.addresses(local).ravel().tolist()
        theirs = self.addresses(remote, self.base).ravel().tolist()
        return self.partner, ours, theirs, np.repeat(self.pool.block_nbytes, len(local)).tolist()


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"Mooncake returned {status}")
