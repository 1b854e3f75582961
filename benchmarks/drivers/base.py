"""What the benchmark asks of a library. It runs in the peers' environment too, so it needs only NumPy."""

import asyncio
import ctypes
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.tickers import ThreadTicker, worst_gap
from kvflow.cli.harness.pool import BlockPool, ordinary_memory
from kvflow.cli.harness.sizes import Geometry
from kvflow.cli.harness.timing import TaskTicker, Timing
from kvflow.cli.harness.worker import Request, Worker

Options = Mapping[str, str]
Styles = dict[str, Callable[[str, list[int], list[int]], Awaitable[object]]]

_THREAD = ThreadPoolExecutor(1)  # the peers spin while they wait, so more threads only slow them down
_PR_SET_THP_DISABLE = 41


class BaseDriver(Worker):
    """One end of a link, whose methods are the commands of its process.

    A subclass defines `open`, `connect` and `transfer`; a store's also `clear`, which drops every object, and
    the op "match", which asks for keys. `role` is "initiator" or "target". `options` may name the "workload".
    """

    def __init__(self, role: str, geometry: Geometry, options: Options) -> None:
        if options.get("thp") == "0":  # for the whole process, so also for a library's own kind of memory
            _refuse_huge_pages()
        self.role, self.options = role, options
        self._memory = self.allocate(geometry.pool_nbytes, options)
        self.address, self.nbytes = self._memory.ctypes.data, self._memory.nbytes
        super().__init__(BlockPool(self._memory, geometry))

    @classmethod
    def allocate(cls, nbytes: int, options: Options) -> NDArray[np.uint8]:
        """Memory for the pool. A run on a library's own kind of memory is a row of its own."""
        if options.get("memory") == "torch":
            import torch

            return torch.empty(nbytes, dtype=torch.uint8).numpy()
        return ordinary_memory(nbytes, huge_pages=options.get("thp") != "0")

    async def open(self) -> object:
        """Start the library and register the pool. The result goes to the other end's `connect`."""
        raise NotImplementedError

    async def connect(self, remote: Any) -> None:
        """Called on both ends at the same time."""
        raise NotImplementedError

    async def reshape(self, geometry: Geometry) -> None:
        """Replace the pool by one of another geometry at the same address. Called on both ends."""
        self.pool = BlockPool(self._memory[: geometry.pool_nbytes], geometry)

    async def look_up(self) -> None:
        """Called on the initiator once both ends are reshaped."""

    def serve(self, op: str, requests: list[Request]) -> None:
        """The target's half of the transfers, for two-sided libraries."""

    def is_written(self, keys: list[int]) -> bool:
        """For a store whose `options` have a "folder": whether this end has nothing left to write of them."""
        raise NotImplementedError

    async def finish_writes(self, keys: list[int]) -> None:
        while not self.is_written(keys):
            await asyncio.sleep(0.01)

    async def empty_memory(self, keys: list[int]) -> None:
        """Leave them only on the disk. Called on the target, and then on the initiator."""

    def node_stats(self) -> Mapping[str, int]:
        """For kvflow's store."""
        return {}

    def styles(self) -> Styles:
        """The ways in which an asyncio program can transfer, the most direct first."""
        return {"in a thread": partial(asyncio.get_running_loop().run_in_executor, _THREAD, self.transfer)}

    def addresses(self, blocks: Sequence[int], base: int | None = None) -> NDArray[np.int64]:
        """Where `blocks` start, as [tensors, blocks], in this pool or in one like it at `base`."""
        return self.pool.starts(blocks, self.address if base is None else base)

    def extent(self) -> tuple[int, int]:
        return self.address, self.nbytes

    def add_pids(self, pids: Sequence[int] = ()) -> list[int]:
        """Count these processes' CPU time too. Gives all that are counted."""
        self.pids += pids
        return self.pids

    async def in_style(self, op: str, requests: list[Request], style: str) -> Timing:
        return await self.all_at_once(op, requests, self.styles()[style])

    async def after_pauses(self, op: str, requests: list[Request], seconds: float) -> Timing:
        times = []
        for request in requests:
            await asyncio.sleep(seconds)
            start = time.perf_counter()
            if (pending := self.transfer(op, *request)) is not None:
                await pending
            times.append(time.perf_counter() - start)
        return Timing(self.nbytes_of(requests), sum(times), 0, times)

    def start_tickers(self) -> None:
        self._tickers = TaskTicker(), ThreadTicker()

    async def stop_tickers(self) -> tuple[float, float]:
        """The worst gaps that the task and the thread saw."""
        task, thread = self._tickers
        return worst_gap(await task.stop()), worst_gap(thread.stop())

    async def attempt(self, op: str, request: Request, timeout: float) -> tuple[str, float]:
        """One transfer that may fail or hang: what became of it, and when."""
        transfer = next(iter(self.styles().values()))
        task = asyncio.ensure_future(transfer(op, *request))
        done, _ = await asyncio.wait([task], timeout=timeout)
        if done:
            outcome = repr(task.exception()) if task.exception() else "succeeded"
        else:
            task.cancel()
            await asyncio.wait([task])
            outcome = f"no return; cancelled ({'cleanly' if task.cancelled() else repr(task.exception())})"
        return outcome, time.monotonic()


def _refuse_huge_pages() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "cannot turn huge pages off")
