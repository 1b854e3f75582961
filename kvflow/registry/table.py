"""A registry's state, with no I/O: who holds each key, and who watches it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import CapacityError

MAX_ENTRIES = 1 << 16
MAX_NBYTES = 32 << 20
MAX_WATCHES = 256


@dataclass(eq=False)
class MemberState:
    """What one member holds and watches. `notify` takes a prefix and changes under it; None deletes."""

    notify: Callable[[str, dict[str, bytes | None]], None]
    keys: set[str] = field(default_factory=set)
    prefixes: set[str] = field(default_factory=set)


class Table:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[MemberState, bytes]] = {}
        self._watchers: dict[str, set[MemberState]] = {}
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, member: MemberState, key: str, packed: bytes) -> None:
        holder, old = self._entries.get(key, (None, b""))
        growth = len(packed) - len(old) + (0 if holder else len(key.encode()))
        if self._nbytes + growth > MAX_NBYTES or (not holder and len(self._entries) >= MAX_ENTRIES):
            raise CapacityError(f"it is full: it holds {MAX_ENTRIES:,} entries or {MAX_NBYTES >> 20} MiB")
        if holder:
            holder.keys.remove(key)
        member.keys.add(key)
        self._entries[key] = member, packed
        self._nbytes += growth
        self._notify(key, packed)

    def delete(self, member: MemberState, key: str) -> None:
        member.keys.discard(key)
        if key in self._entries and self._entries[key][0] is member:
            self._nbytes -= len(key.encode()) + len(self._entries.pop(key)[1])
            self._notify(key, None)

    def listing(self, prefix: str) -> dict[str, bytes]:
        return {key: packed for key, (_, packed) in self._entries.items() if key.startswith(prefix)}

    def watch(self, member: MemberState, prefix: str) -> None:
        """Later changes under `prefix` go to the member."""
        if prefix not in member.prefixes and len(member.prefixes) >= MAX_WATCHES:
            raise CapacityError(f"a member may watch at most {MAX_WATCHES} prefixes")
        member.prefixes.add(prefix)
        self._watchers.setdefault(prefix, set()).add(member)

    def unwatch(self, member: MemberState, prefix: str) -> None:
        if prefix in member.prefixes:
            member.prefixes.remove(prefix)
            self._watchers[prefix].remove(member)
            if not self._watchers[prefix]:
                del self._watchers[prefix]

    def remove(self, member: MemberState) -> None:
        for prefix in list(member.prefixes):
            self.unwatch(member, prefix)
        while member.keys:
            self.delete(member, member.keys.pop())

    def _notify(self, key: str, packed: bytes | None) -> None:
        for prefix, members in list(self._watchers.items()):
            if key.startswith(prefix):
                for member in list(members):
                    member.notify(prefix, {key: packed})
