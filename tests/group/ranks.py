"""Makes the ranks of one group, in the test's process and in others."""

import asyncio

from support import WAIT_TIMEOUT, outcome
from support.scarcity import allow_descriptors, cap_memory

import kvflow


async def join(side, address, rank, size):
    # A side closes its `engine` before the leak check.
    side.group = side.engine = kvflow.Group(address, rank=rank, size=size, timeout=WAIT_TIMEOUT)
    await side.group.start()


async def outcomes(*awaitables):
    return await asyncio.gather(*map(outcome, awaitables))


def assert_all(errors, kind, *words):
    assert errors
    for error in errors:
        assert type(error) is kind, repr(error)
        assert all(word in str(error) for word in words), repr(error)


class Ranks:
    def __init__(self, lab):
        self.address = lab.silent_address()
        self._lab = lab
        self._groups = []

    def new(self, rank, size, address=None, **options):
        options.setdefault("timeout", WAIT_TIMEOUT)
        self._groups.append(kvflow.Group(address or self.address, rank=rank, size=size, **options))
        return self._groups[-1]

    async def near(self, size, **options):
        """Start every rank in this process."""
        return await asyncio.gather(*(self.new(rank, size, **options).start() for rank in range(size)))

    async def with_far(self, far_rank, size, *, spare_memory=None):
        """Start one rank in a new process. Gives that process, then the other ranks."""
        far = await self._lab.process()
        if spare_memory:
            await far.run(allow_descriptors)
            await far.run(cap_memory, spare_memory)
        near = [self.new(rank, size) for rank in range(size) if rank != far_rank]
        await asyncio.gather(far.run(join, self.address, far_rank, size), *(group.start() for group in near))
        return far, *near

    async def close(self):
        while self._groups:
            await self._groups.pop().close()
