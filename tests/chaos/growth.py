"""Judges the memory of the processes that live for the whole run.

Pinned staging buffers are not counted here: more of them than `staging` allows is a leak. Nor are the pages
of a node's log of removals, which has its own bound.
"""

from .findings import Finding
from .paths import PREFILLS, survives

# Until then, allocators' arenas and threads' buffers are still being touched for the first time.
WARM_AFTER_TRANSFERS = 100_000
_MAX_NBYTES_COLD, _MAX_NBYTES_WARM = 32 << 20, 2 << 20
_MAX_OBJECTS_WARM = 5_000
_ENDED_KEYS = 65_536


async def fill_ended_keys(member):
    """An engine remembers this many, for ten minutes.

    Their number would look like a leak as it rose, and hide one as it fell. So each rest has a full table.
    """
    if survives(member.name) and member.pools:
        issue = member.engine.offer if member.name in PREFILLS else member.engine.reserve
        selection = member.pools["small"].cache.select(range(4))
        for _ in range(_ENDED_KEYS):
            await issue(selection).revoke()


class Growth:
    def __init__(self):
        self._baselines = {}
        self._warm = False

    def note(self, transfers, footprints):
        """Compares with the first rest, and later with the first at which the run was warm."""
        for name, footprint in footprints.items():
            first = self._baselines.setdefault(name, footprint)
            grown = max(
                footprint.resident_nbytes - first.resident_nbytes,
                footprint.allocated_nbytes - first.allocated_nbytes,
            )
            if grown > (_MAX_NBYTES_WARM if self._warm else _MAX_NBYTES_COLD):
                raise Finding(f"growth: {name} has gained {grown / 2**20:.1f} MiB")
            if self._warm and (gained := footprint.python_objects - first.python_objects) > _MAX_OBJECTS_WARM:
                raise Finding(f"growth: {name} has gained {gained:,} Python objects")
        if not self._warm and transfers >= WARM_AFTER_TRANSFERS:
            self._baselines, self._warm = dict(footprints), True
