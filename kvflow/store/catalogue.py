"""A store whose names do not determine their values, as `kvflow.compat` needs: they can be listed and reused.

So a removal counts only if every member confirms it. A member that is out of touch with the registry may miss
a removal, or not know every member, so it drops these values, and its calls fail.
"""

from typing import Any, Literal

from ..errors import PeerLostError
from .client import Client
from .keys import digests, scope_of
from .placement import Member
from .session import PutResult
from .store import Store
from .values import Buffers, Values

Removal = Literal["removed", "missing", "leased"]

# These keep a call's labels within one message.
MAX_NAMES = 2048
MAX_NAME_NBYTES = 8192
_ATTEMPTS = 8


class OutOfTouchError(PeerLostError):
    pass


class Catalogue:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._scope = scope_of(store._namespace, None)

    async def put(
        self, names: list[bytes], values: Values, rows: list[int], replicas: int, pin: float, replace: bool
    ) -> dict[int, PutResult]:
        """Store those rows. A name that is held keeps its value, unless `replace`."""
        client, _ = self._running()
        if not client.members:
            return dict.fromkeys(rows, "full")
        keys, values.labels = self._keys(names), [self._scope + name for name in names]
        # Of rows with one name, the last wins if each replaces the one before.
        winners = {keys[row]: row for row in (rows if replace else reversed(rows))}
        results: dict[int, PutResult] = dict.fromkeys(sorted(winners.values()), "exists")
        # A value that no node could hold must not remove the old one.
        most = max(member.capacity for member in client.members)
        results.update({row: "full" for row in results if replace and values.sizes[row] > most})
        async with self._store._granted(values, None) as (client, grant, left):
            for _ in range(_ATTEMPTS if replace else 1):
                # After a replacement, "exists" says that another writer came in between.
                if not (due := [row for row in results if results[row] == "exists"]):
                    break
                if replace:
                    await self.remove([names[row] for row in due], 0)
                elif len(client.members) > 1:
                    # A node that joined since the first put would take a second value.
                    sizes = await client.sizes([keys[row] for row in due], False, left)
                    due = [row for row, nbytes in zip(due, sizes, strict=True) if nbytes < 0]
                results |= await client.put(keys, due, values, grant, replicas, pin, left)
        if replace:
            results = {row: "failed" if got == "exists" else got for row, got in results.items()}
        return {row: results[winners[keys[row]]] for row in rows}

    async def get_into(self, names: list[bytes], into: Values) -> list[int]:
        """Each value's size, or -1. A value that `into` does not take is not loaded."""
        self._running()
        async with self._store._granted(into, None) as (client, grant, left):
            sizes = await client.get(self._keys(names), into, grant, left)
        self._running()  # A process that was frozen learns only now that it lost touch.
        return sizes

    async def get(self, names: list[bytes]) -> list[bytearray | None]:
        found: list[bytearray | None] = [None] * len(names)
        sizes = dict(enumerate(await self.sizes(names)))
        for _ in range(_ATTEMPTS):  # A value may be replaced by one of another size in between.
            if not (rooms := {row: bytearray(nbytes) for row, nbytes in sizes.items() if nbytes >= 0}):
                break
            into = _ExactBuffers(list(rooms.values()), True, None)
            sizes = dict(zip(rooms, await self.get_into([names[row] for row in rooms], into), strict=True))
            for row, room in rooms.items():
                if sizes[row] == len(room):
                    found[row] = room
                    del sizes[row]
        return found

    async def sizes(self, names: list[bytes]) -> list[int]:
        """-1 for a name that is not held. This counts as using them."""
        client, timeout = self._running()
        sizes = await client.sizes(self._keys(names), True, timeout)
        self._running()
        return sizes

    async def holders(self, names: list[bytes]) -> list[dict[Member, int]]:
        """For each name, the size of its value on each member that has one."""
        client, timeout = self._running()
        answers = await client.ask_all(client.members, ["has", self._keys(names), False], timeout)
        return [
            {member: sizes[row] for member, sizes in sorted(answers.items()) if sizes[row] >= 0}
            for row in range(len(names))
        ]

    async def remove(self, names: list[bytes], lease: float) -> list[Removal]:
        """A value stays, with all its replicas, if one was asked for in the last `lease` seconds."""
        keys = self._keys(names)
        leased = set[bytes]().union(*await self._ask_each("leased", keys, lease) if lease else ())
        free = [key for key in keys if key not in leased]
        said = zip([False] * len(free), *await self._ask_each("remove", free), strict=True)
        return ["leased" if key in leased else "removed" if any(next(said)) else "missing" for key in keys]

    async def names(self) -> list[bytes]:
        """Every name that is held throughout the call."""
        client, timeout = self._running()
        found: set[bytes] = set()
        for member in client.members:
            start = None
            while start != 0:
                answers = await client.ask_all([member], ["labels", self._scope, start or 0], timeout)
                if not answers:
                    raise PeerLostError(f"the node at {member.address} did not list its keys")
                page, start = answers[member]
                found.update(page)
        return list(found)

    async def _ask_each(self, *query: object) -> list[Any]:
        client, timeout = self._running()
        members = client.members
        answers = await client.ask_all(members, list(query), timeout)
        self._running()
        if silent := [member for member in members if member not in answers]:
            raise PeerLostError(f"the node at {silent[0].address}, which may hold the value, did not answer")
        return list(answers.values())

    def _keys(self, names: list[bytes]) -> list[bytes]:
        return digests(self._store._namespace, None, names)

    def _running(self) -> tuple[Client, float]:
        client = self._store._joined_client()
        if not client.lowlevel.membership.in_touch:
            raise OutOfTouchError("this member is out of touch with the registry, and is reconnecting")
        return client, client.lowlevel.timeout()


class _ExactBuffers(Buffers):
    def takes(self, row: int, nbytes: int) -> bool:
        return False
