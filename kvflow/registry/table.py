"""A registry's state, with no I/O: who holds each key, and who watches it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import CapacityError

MAX_ENTRIES = 1 << 16
MAX_NBYTES = 32 << 20
MAX_WATCHES = 256


@dataclass(eq=False)
class Seat:
    """One member's place. `tell` takes a watched prefix and changes under it; None deletes."""

    tell: Callable[[str, dict[str, bytes | None]], None]
    keys: set[str] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)


class Table:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[Seat, bytes]] = {}
        self._watchers: dict[str, set[Seat]] = {}
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, seat: Seat, key: str, packed: bytes) -> None:
        holder, old = self._entries.get(key, (None, b""))
        growth = len(packed) - len(old) + (0 if holder else len(key.encode()))
        if self._nbytes + growth > MAX_NBYTES or (not holder and len(self._entries) >= MAX_ENTRIES):
            raise CapacityError(f"it is full: it holds {MAX_ENTRIES:,} entries or {MAX_NBYTES >> 20} MiB")
        # Either may run out of memory. A seat may list a key that it does not hold, but never the reverse.
        seat.keys.add(key)
        self._entries[key] = seat, packed
        if holder and holder is not seat:
            holder.keys.remove(key)
        self._nbytes += growth
        self._tell(key, packed)

    def delete(self, seat: Seat, key: str) -> None:
        seat.keys.discard(key)
        if key in self._entries and self._entries[key][0] is seat:
            self._nbytes -= len(key.encode()) + len(self._entries.pop(key)[1])
            self._tell(key, None)

    def listing(self, prefix: str) -> dict[str, bytes]:
        return {key: packed for key, (_, packed) in self._entries.items() if key.startswith(prefix)}

    def watch(self, seat: Seat, prefix: str) -> None:
        """Later changes under `prefix` go to the seat."""
        if prefix not in seat.prefixes and len(seat.prefixes) >= MAX_WATCHES:
            raise CapacityError(f"a member may watch at most {MAX_WATCHES} prefixes")
        seat.prefixes.add(prefix)
        self._watchers.setdefault(prefix, set()).add(seat)

    def unwatch(self, seat: Seat, prefix: str) -> None:
        if prefix in seat.prefixes:
            seat.prefixes.remove(prefix)
            self._watchers[prefix].remove(seat)
            if not self._watchers[prefix]:
                del self._watchers[prefix]

    def vacate(self, seat: Seat) -> None:
        for prefix in list(seat.prefixes):
            self.unwatch(seat, prefix)
        while seat.keys:
            self.delete(seat, seat.keys.pop())

    def _tell(self, key: str, packed: bytes | None) -> None:
        for prefix, seats in list(self._watchers.items()):
            if key.startswith(prefix):
                for seat in list(seats):
                    seat.tell(prefix, {key: packed})
