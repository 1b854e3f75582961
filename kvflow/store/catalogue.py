"""A store whose names do not determine their values, as `kvflow.compat` needs: they can be listed and reused.

A member that is out of touch with the registry may not know every node, so its calls fail.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal

import numpy

from .._util.time import deadline
from ..engine.lowlevel import split_fields
from ..errors import PeerLostError
from ..registry import View
from . import removals, wire, writes
from .formats import BUFFERS
from .keys import digests, scope_of
from .lookups import Search
from .placement import Member, Preferred
from .reads import Read
from .session import Session
from .store import Store
from .values import Buffers, Values
from .wire import Array, Verb
from .writes import PutResult

Removal = Literal["removed", "missing", "leased"]

# These keep a call's labels within one message.
MAX_NAMES = 2048
MAX_NAME_NBYTES = 8192
_NEVER_STORED = bytes(MAX_NAME_NBYTES + 1)
_ATTEMPTS = 8
_ALIASES = "aliases/"


class OutOfTouchError(PeerLostError):
    pass


@dataclass(frozen=True)
class PutOptions:
    replicas: int = 1
    pin: float = 0
    replace: bool = False
    preferred: Sequence[str] = ()  # Nodes to try first, by their aliases. An unknown one is skipped.


class Catalogue:
    def __init__(self, store: Store) -> None:
        self._store, self.lowlevel = store, store._joined_fleet().lowlevel
        self._scope = scope_of(store._namespace)
        self._aliases: View = {}  # By incarnation, what each member goes by.

    async def announce(self, aliases: list[str]) -> None:
        """Let writers prefer this member's node by any of these names, and learn the other members' names."""
        lowlevel, membership = self.lowlevel, self.lowlevel.membership

        def changed(view: View) -> None:
            self._aliases = view

        async with deadline(lowlevel.timeout(), lambda: f"publishing this member's names in {membership}"):
            await membership.watch(_ALIASES, changed)
            if aliases:
                await membership.publish(_ALIASES + lowlevel.incarnation, aliases)

    def preferred(self, options: PutOptions) -> Preferred:
        """Several nodes may go by one alias, such as their host's. This member's own then stands for it."""
        groups = []
        for alias in options.preferred:
            named = [
                member
                for member in self.session().members
                if isinstance(aliases := self._aliases.get(member.incarnation), list | tuple)
                and alias in aliases
            ]
            groups.append([each for each in named if each.incarnation == self.lowlevel.incarnation] or named)
        return groups

    async def put(
        self, names: list[bytes], values: Values, rows: list[int], options: PutOptions
    ) -> dict[int, PutResult]:
        """Store those rows. A name that is held keeps its value, unless it is to be replaced."""
        if not (members := self.session().fleet.members):
            return dict.fromkeys(rows, "full")
        keys, values.labels, replace = self.keys(names), list(map(self.label, names)), options.replace
        # Of rows with one name, the last wins if each replaces the one before.
        winners = {names[row]: row for row in (rows if replace else reversed(rows))}
        results: dict[int, PutResult] = dict.fromkeys(sorted(winners.values()), "exists")
        # A value that no node could hold must not remove the old one.
        most = max(member.capacity for member in members)
        results.update({row: "full" for row in results if replace and values.sizes[row] > most})
        async with self.granted(values) as session:
            for _ in range(_ATTEMPTS if replace else 1):
                # After a replacement, "exists" says that another writer came in between.
                if not (due := [row for row in results if results[row] == "exists"]):
                    break
                if replace:
                    # A node that is away drops its value when it returns, whether or not it hears of this.
                    await removals.remove(session, keys[due], [BUFFERS.family], despite_absence=True)
                elif len(members) > 1:
                    # If another node has it, its home would take a second value.
                    held = await Search(session, keys[due], [BUFFERS.family], False).until(bool)
                    due = [row for row, there in zip(due, held, strict=True) if not there]
                lacking = numpy.zeros(len(keys), int)
                lacking[due] = min(options.replicas, 1 << 31)
                got = await writes.put(
                    session, keys, values, lacking, options.pin, None, self.preferred(options)
                )
                results |= {row: writes.RESULTS[got[row]] for row in due}
        if replace:
            results = {row: "failed" if got == "exists" else got for row, got in results.items()}
        return {row: results[winners[names[row]]] for row in rows}

    async def get_into(self, names: list[bytes], into: Values) -> list[int]:
        """Each value's size, or -1. A value that `into` does not take is not loaded."""
        async with self.granted(into) as session:
            sizes: list[int] = (await Read(session, self.keys(names), into).run()).tolist()
        self.session()  # A process that was frozen learns only now that it lost touch.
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
        await (search := Search(self.session(), self.keys(names), [BUFFERS.family], True)).until(bool)
        self.session()
        return search.sizes.tolist()  # type: ignore[no-any-return]

    async def holders(self, names: list[bytes]) -> list[dict[Member, int]]:
        """For each name, the size of its value on each member that has one."""
        search = Search(self.session(), self.keys(names), [BUFFERS.family], False)
        await search.everywhere(numpy.arange(len(names)))
        return [
            dict.fromkeys(sorted(member for member, _ in holding), nbytes)
            for holding, nbytes in zip(search.holdings, search.sizes.tolist(), strict=True)
        ]

    async def remove(self, names: list[bytes], lease: float) -> list[Removal]:
        """A value stays, with all its replicas, if one was asked for in the last `lease` seconds."""
        session, keys, leased = self.session(), self.keys(names), numpy.zeros(len(names), bool)

        def note(_: Member, answer: bytes) -> None:
            wire.check_lengths(len(keys), *(flags := wire.parse(answer, "u1")))
            leased[flags[0] > 0] = True

        if lease:
            await session.ask(dict.fromkeys(session.working, wire.request(Verb.LEASED, (lease,), keys)), note)
        there = iter(await removals.remove(session, keys[~leased], [BUFFERS.family]))
        return ["leased" if stays else "removed" if next(there) else "missing" for stays in leased]

    async def names_to_remove(self) -> list[bytes]:
        """Every name that is held throughout the call. A node that is away will drop all that it has."""
        session, found = self.session(), set[bytes]()
        await removals.remove(session, numpy.frombuffer(self._scope, wire.KEY), [removals.LABELLED])
        for member in session.members:
            start = None
            while start != 0:
                answer = await self.session().ask_one(
                    member, wire.request(Verb.LABELS, (start or 0, 0), self._scope)
                )
                cursor, _, _, page = wire.parse(answer, "<u4", bytes, bytes, bytes)
                wire.check_lengths(1, cursor)
                found.update(split_fields(page))
                start = cursor[0]
        return list(found)

    # These are also for `Drafts` and `Holds`.

    def label(self, name: bytes) -> bytes:
        return self._scope + name

    def granted(self, values: Values) -> AbstractAsyncContextManager[Session]:
        self.session()
        return self._store._granted(values, None)

    def keys(self, names: list[bytes]) -> Array:
        # The empty name is never stored, but may be asked for.
        return digests(self._store._namespace, [name or _NEVER_STORED for name in names], MAX_NAME_NBYTES + 1)

    def session(self) -> Session:
        session = self._store._session(None)
        if not session.lowlevel.membership.in_touch:
            raise OutOfTouchError("this member is out of touch with the registry, and is reconnecting")
        return session


class _ExactBuffers(Buffers):
    def takes(self, row: int, nbytes: int) -> bool:
        return False
