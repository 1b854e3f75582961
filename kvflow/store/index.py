"""Which values a node has, where they lie, and which go first. It does no I/O."""

import math
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence

from .arena import Arena, rounded
from .labels import Labels
from .origins import PLAIN, Origin

# The value's size, then its extents. Plain tuples keep a key under 400 bytes, and the GC does not track them.
Entry = tuple[int, ...]


class Index:
    def __init__(self, capacity: int) -> None:
        self.evictions = 0
        self.labels = Labels()
        self._arena = Arena(capacity)
        self.capacity = self._arena.free_nbytes
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # Least recently used first.
        self._pins: dict[bytes, float] = {}
        self._origins: dict[bytes, Origin] = {}  # Those that are not plain, which most are.
        self._readers: Counter[Entry] = Counter()
        self._removed: set[Entry] = set()  # Removed while being read, so not yet freed.

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def used_nbytes(self) -> int:
        return self.capacity - self._arena.free_nbytes

    def find(self, keys: Iterable[bytes]) -> list[Entry | None]:
        return list(map(self._entries.get, keys))

    def origins(self, keys: Iterable[bytes]) -> set[Origin]:
        """Of the values that are there."""
        return {self._origins.get(key, PLAIN) for key in keys if key in self._entries}

    def touch(self, keys: Sequence[bytes], pin: float = 0) -> None:
        """The first counts as the most recent, so that a prefix loses its tail before its head."""
        held = list(filter(self._entries.__contains__, reversed(keys)))
        deque(map(self._entries.move_to_end, held), maxlen=0)
        for key in held if pin else ():
            self._pins[key] = max(self._pins.get(key, 0), time.monotonic() + pin)

    def allocate(self, keys: Sequence[bytes], sizes: Sequence[int]) -> list[Entry | None]:
        """Room for each new key that fits. It evicts only if that makes room, and none of `keys`."""
        batch, most = set(keys), float(self.capacity)
        entries: list[Entry | None] = []
        for key, nbytes in zip(keys, sizes, strict=True):
            needed = rounded(nbytes)
            if key not in self._entries and self._arena.free_nbytes < needed <= most:
                most = min(most, self._make_room(needed, batch))
            fits = key not in self._entries and needed <= self._arena.free_nbytes
            entries.append((nbytes, *self._arena.allocate(needed)) if fits else None)
        return entries

    def insert(self, key: bytes, entry: Entry, origin: Origin = PLAIN) -> bool:
        """False, and its room is freed, if another writer was first."""
        first = self._entries.setdefault(key, entry) is entry
        if not first:
            self.free(entry)
        elif origin != PLAIN:
            self._origins[key] = origin
        return first

    def free(self, entry: Entry) -> None:
        self._arena.free(entry[1:])

    def remove(self, key: bytes) -> bool:
        self._pins.pop(key, None)
        self._origins.pop(key, None)
        self.labels.discard(key)
        if entry := self._entries.pop(key, None):
            self._removed.add(entry) if entry in self._readers else self.free(entry)
        return entry is not None

    def hold(self, entries: Iterable[Entry]) -> None:
        self._readers.update(entries)

    def release(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if readers := self._readers.pop(entry) - 1:
                self._readers[entry] = readers
            elif entry in self._removed:
                self._removed.remove(entry)
                self.free(entry)

    def _make_room(self, needed: int, batch: set[bytes]) -> float:
        """Evict until `needed` bytes are free, and give infinity; or else give the most that could be."""
        room, now = self._arena.free_nbytes, time.monotonic()
        victims, spared = list[bytes](), list[bytes]()
        for key, entry in self._entries.items():
            if room >= needed:
                break
            if key in batch or entry in self._readers or self._pins.get(key, 0) > now:
                spared.append(key)
            else:
                victims.append(key)
                room += rounded(entry[0])
        if room < needed:
            return room
        for key in spared:  # So that the next eviction need not walk past them.
            self._entries.move_to_end(key)
        for key in victims:
            self.remove(key)
        self.evictions += len(victims)
        return math.inf
