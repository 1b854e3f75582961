"""Keys that only one member puts and removes, so that it knows which of them must stay removed.

That is promised as long as a returning node finds one listed that heard of the removal. Here that is the
keeper, the node that is never killed.
"""

from collections import deque

import kvflow
from kvflow.store.service import Service

from . import storing
from .blocks import SIZES
from .findings import Finding

_SHARED_KEYS = max(size.keys for size in SIZES.values())
_BATCH, _BATCHES = 4, 64
# This many batches wait for their removal, so that a node that goes away has some of them.
_KEPT = 6


def _lists(fleet, address):
    return any(node.address == address for node in fleet.members)


def catch_up_only_with(keeper):
    async def with_the_keeper(service, catch_up=Service._catch_up):
        if service._behind:
            await service._publish()
        return _lists(service._fleet, keeper) and await catch_up(service)

    Service._catch_up = with_the_keeper


class OwnKeys:
    """It puts its batches in turn, and removes each a little later. So a key stays removed for seconds."""

    def __init__(self, member):
        self._member = member
        first = _SHARED_KEYS + member.path.members.index(member.name) * _BATCHES * _BATCH
        self._labels = deque(range(first, first + _BATCHES * _BATCH, _BATCH))
        self._put = deque()
        self._removed = set()

    async def step(self):
        self._labels.rotate()
        self._removed.discard(label := self._labels[0])
        await storing.put(self._member, self._member.pools["small"], _BATCH, label)
        self._put.append(label)
        if len(self._put) > _KEPT:
            await self._remove(self._put.popleft())
        await self.check()

    async def check(self):
        member = self._member
        if not (labels := sorted(self._removed)):
            return
        keys = [key for label in labels for key in storing.keys_of(label, _BATCH)]
        if held := await member.calls.make("exists", None, member.store.exists, keys):
            _check_none(keys, held, "exists")
            member.tally["store", "removed keys looked for"] += len(keys)
        label = member.rng.choice(labels)
        hits = await storing.get(member, member.pools["small"], _BATCH, label)
        _check_none(storing.keys_of(label, _BATCH), hits, "get")

    async def _remove(self, label):
        member = self._member
        keys, layouts = storing.keys_of(label, _BATCH), [member.pools["small"].cache.layout]
        told = _lists(member.store._fleet, member.keeper)
        found = await member.calls.make(
            "remove", "small", member.store.remove, keys, layouts=member.rng.choice([None, layouts])
        )
        member.tally["remove", "failed" if found is None else "found" if any(found) else "missing"] += 1
        if found is not None and told and _lists(member.store._fleet, member.keeper):
            self._removed.add(label)


def _check_none(keys, hits, call):
    if back := [key for key, hit in zip(keys, hits, strict=False) if hit]:
        raise Finding(f"removed key: {call} found {', '.join(back)}")


async def remove_all(member):
    """Give whether that was confirmed."""
    keys = storing.keys_of(0, _SHARED_KEYS + len(member.path.members) * _BATCHES * _BATCH)
    try:
        await member.store.remove(keys, timeout=60)
    except kvflow.PeerLostError:
        return False
    return True
