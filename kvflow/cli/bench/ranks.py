"""Some of a group's ranks, each in a process of its own."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import kvflow
from kvflow.cli.bench.child import Channel, child
from kvflow.cli.bench.conversation import PATIENCE, Trust
from kvflow.cli.bench.method.clocks import collectives

CALLS_IN_A_ROUND = 100


class Ranks:
    def __init__(self, children: list[Channel]) -> None:
        self._children = children

    async def start(self, address: str, timeout: float) -> None:
        for rank in self._children:
            await rank.tell((address, timeout))

    async def joined(self) -> None:
        for rank in self._children:
            await rank.hear()

    async def times(self) -> list[dict[str, list[float]]]:
        """Each rank's durations, by collective. It comes after `joined`."""
        return [await rank.hear() for rank in self._children]


@asynccontextmanager
async def spawned(ranks: range, size: int, rounds: int, trust: Trust) -> AsyncIterator[Ranks]:
    """Ranks that have done their imports, and wait for the group's address."""
    async with AsyncExitStack() as stack:
        children = [
            await stack.enter_async_context(child(_rank, rank, size, rounds, trust)) for rank in ranks
        ]
        for rank in children:
            await rank.hear()
        yield Ranks(children)


async def _rank(parent: Channel, rank: int, size: int, rounds: int, trust: Trust) -> dict[str, list[float]]:
    await parent.tell("ready")
    address, timeout = await parent.hear()
    group = kvflow.Group(address, rank=rank, size=size, timeout=PATIENCE, **trust)
    await group.start(timeout=timeout)
    try:
        await parent.tell("joined")
        return await collectives(group, rank, size, CALLS_IN_A_ROUND * rounds)
    finally:
        await group.close()
