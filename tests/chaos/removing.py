"""Keys that only one member puts and removes, so that it knows which of them must stay removed."""

from collections import deque

import kvflow

from . import storing
from .blocks import SIZES
from .findings import Finding

_SHARED_KEYS = max(size.keys for size in SIZES.values())
_BATCH, _BATCHES = 4, 64
# This many batches wait for their removal, so that a node that goes away has some of them.
_KEPT = 6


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
        found = await member.calls.make(
            "remove", "small", member.store.remove, keys, layouts=member.rng.choice([None, layouts])
        )
        member.tally["remove", "failed" if found is None else "found" if any(found) else "missing"] += 1
        if found is not None:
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
