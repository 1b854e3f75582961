"""Makes a member's calls, cuts some of them short, and judges how they end."""

import asyncio
from collections import Counter

import kvflow

from .findings import Finding

# Seconds, before the path's pace. Faults last for both less and more than these.
TIMEOUT, LIVENESS = 1.5, 1.0

_CUT_SHORT = {"small": 0.05, "medium": 0.15, "large": 0.5}
_LOST = kvflow.PeerLostError, kvflow.DeadlineError
_ENDED, _UNREGISTERED = (*_LOST, kvflow.ExpiredError), (*_LOST, kvflow.NotFoundError)
# What a fault may make of each call. Any other error blames a caller that did nothing wrong.
_ERRORS = {
    **dict.fromkeys(["link", "send", "unlink"], _LOST),
    **dict.fromkeys(["offer", "reserve", "fetch", "deliver", "decline"], _ENDED),
    **dict.fromkeys(["look-up", "pull", "push", "read", "write"], _UNREGISTERED),
    **dict.fromkeys(["put", "get", "exists"], ()),
    "remove": (kvflow.PeerLostError,),
}


async def _cancelled_twice(calling, seconds):
    """The second comes while it may be waiting for its fence."""
    async with asyncio.timeout(seconds), asyncio.timeout(1.5 * seconds):
        return await calling


class Calls:
    def __init__(self, watch, rng, tally, path):
        self.timeout = TIMEOUT * path.pace
        self._watch, self._rng, self._tally = watch, rng, tally
        # A stand-in's stream freezes with its process and is taken for hung, and Soft-RoCE's retries run out.
        self._device_errors = (kvflow.DeviceError,) if path.has_devices else ()
        self._usual_seconds = {}
        self._in_flight = Counter()

    def moment(self, what, size):
        """Now and then, a time at which such a call is likely to be under way. Otherwise None."""
        if size and self._rng.random() < _CUT_SHORT[size] / 2:
            return 1e-6 + self._usual_seconds.get((what, size), 0) * self._rng.random()
        return None

    def took(self, what, size, seconds):
        """The estimate falls at once and rises slowly, so that a frozen peer does not distort it."""
        usual = self._usual_seconds.get((what, size), seconds)
        self._usual_seconds[what, size] = min(seconds, 1.5 * usual + 1e-4)

    async def make(self, what, size, call, *arguments, **options):
        """Give its result, or None if it failed. One with a `size` may be cancelled, or short of time."""
        timeout, cancel = self.moment(what, size) or self.timeout, self.moment(what, size)
        started = asyncio.get_running_loop().time()
        try:
            with self._watch.bound(what, timeout):
                calling = call(*arguments, **options, timeout=timeout)
                result = await (_cancelled_twice(calling, cancel) if cancel else calling)
        except kvflow.KVFlowError as error:
            # A store's call takes a node's failure for a miss, but can run out of time behind a stream.
            behind = isinstance(error, kvflow.DeadlineError) and "the caller's stream" in str(error)
            expected = behind or isinstance(error, _ERRORS[what] + self._device_errors)
            if not expected or type(error) is kvflow.ProtocolError:
                raise Finding(f"wrong error: {what} raised {error!r}") from error
            self._tally["error", type(error).__name__] += 1
        except TimeoutError:
            if cancel is None:
                raise
            self._tally["error", "cancelled"] += 1
        else:
            self.took(what, size, asyncio.get_running_loop().time() - started)
            return True if result is None else result
        return None

    async def transfer(self, what, size, peer, call, *arguments):
        """As `make`, and counts by which way the bytes went."""
        self._in_flight[peer.name] += 1
        company = "alone on its link" if self._in_flight[peer.name] == 1 else "among others"
        try:
            done = await self.make(what, size, call, *arguments)
        finally:
            self._in_flight[peer.name] -= 1
        if done:
            self._tally["call", company] += 1
            self._tally["transport", done.transport] += 1
            self._tally["link", "encrypted" if peer.encrypted else "plain"] += 1
        return done
