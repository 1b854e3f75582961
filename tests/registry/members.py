"""Members for the registry's tests."""

import asyncio

from support import WAIT_TIMEOUT

from kvflow.control.trust import Trust
from kvflow.registry import membership_of

LEASE = 2


class Seen:
    """A watcher that keeps every view that it was shown."""

    def __init__(self):
        self.views = []
        self._changed = asyncio.Event()

    def __call__(self, view):
        self.views.append(view)
        self._changed.set()

    @property
    def now(self):
        return self.views[-1]

    async def becomes(self, view):
        async with asyncio.timeout(WAIT_TIMEOUT):
            while self.now != view:
                self._changed.clear()
                await self._changed.wait()

    async def stays(self, seconds):
        """Whether nothing changes for a while."""
        count = len(self.views)
        await asyncio.sleep(seconds)
        return len(self.views) == count


async def watching(member, prefix="nodes/"):
    seen = Seen()
    seen.stop = await member.watch(prefix, seen)
    return seen


async def publish_from(side, url, key):
    """For `Child.run`: hold `key` from that process."""
    side.member = membership_of(url, Trust(), LEASE)
    await side.member.publish(key, "far")
