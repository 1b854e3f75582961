"""What the benchmark asks of a library."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.method.pool import Pool, ordinary_memory

Options = Mapping[str, str]
Styles = dict[str, Callable[[str, list[int], list[int]], Awaitable[object]]]

_THREAD = ThreadPoolExecutor(1)  # the peers spin while they wait, so more threads only slow them down


class BaseDriver:
    """One end of a link. `role` is "initiator" or "target"; `options` may name the "workload"."""

    extra_pids: Sequence[int] = ()  # further processes whose CPU time counts

    def __init__(self, role: str, pool: Pool, options: Options) -> None:
        self.role, self.pool, self.options = role, pool, options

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

    async def recut(self) -> None:
        """`pool` has been replaced, on both ends, by one of another shape at the same address."""

    async def look_up(self) -> None:
        """Called on the initiator once both ends are recut."""

    def transfer(self, op: str, local: list[int], remote: list[int]) -> Awaitable[None] | None:
        """Pull or push those blocks of every tensor, ending once the bytes are in the destination.

        Descriptors are built here, under the clock. For a store, `remote` holds keys, and the op
        "match" asks for them.
        """
        raise NotImplementedError

    def serve(self, op: str, local: list[int]) -> None:
        """The target's half of a transfer, for two-sided libraries."""

    def clear(self) -> Awaitable[None] | None:
        """Drop every object, for stores."""
        raise NotImplementedError

    def upload(self) -> None:
        """The pool has been filled, for drivers that keep it on a device."""

    def download(self) -> None:
        """The pool is about to be checked."""

    def stats(self) -> dict[str, int]:
        """The library's own counters."""
        raise NotImplementedError

    def styles(self) -> Styles:
        """The ways in which an asyncio program can transfer, the most direct first."""
        return {"in a thread": partial(asyncio.get_running_loop().run_in_executor, _THREAD, self.transfer)}
