"""A proxy's processes, as one of them sees them. By default it is the only one."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ..failures import Failure
from .channel import Channel, process_lost
from .shared import Shared

LEADER = 0


class Team:
    def __init__(self, size: int = 1, index: int = LEADER, fd: int = -1) -> None:
        self.size, self.index = size, index
        self.shared = Shared(size, index, fd)
        self.channels: dict[int, Channel] = {}  # The leader has one to each other process.
        self.procedures: dict[str, Callable[..., Awaitable[Any]]] = {
            "relay": self.call,
            "ping": lambda: asyncio.sleep(0),
        }

    async def call(self, index: int, name: str, *args: object) -> Any:
        """Run one of `procedures` in that process. Raises Failure."""
        if index == self.index:
            return await self.procedures[name](*args)
        if self.index != LEADER:
            return await self.channels[LEADER].call("relay", index, name, *args)
        if index not in self.channels:
            raise process_lost()
        return await self.channels[index].call(name, *args)

    async def call_others(self, name: str, *args: object, timeout: float | None = None) -> list[Any]:
        """The results from the other processes that answer. The procedure must raise nothing."""

        async def results(index: int) -> list[Any]:
            try:
                async with asyncio.timeout(timeout):
                    return [await self.call(index, name, *args)]
            except (Failure, TimeoutError):
                return []

        each = await asyncio.gather(*(results(index) for index in range(self.size) if index != self.index))
        return [result for found in each for result in found]

    async def call_all(self, name: str, *args: object) -> list[Any]:
        own, others = await asyncio.gather(self.call(self.index, name, *args), self.call_others(name, *args))
        return [own, *others]
