"""A member's share of the store. Clients move the bytes themselves, each call under a lease of its own."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from msgspec import Meta

from .._util.schema import Schema
from .._util.time import seconds
from ..engine.lowlevel import Access, LowLevel, Operation, Query
from ..engine.peer import Peer
from ..errors import ClosedError, ExpiredError, ProtocolError
from ..metrics import Reading
from .index import Entry, Index
from .origins import ORIGIN, PLAIN, Origin

_MISSING = -1
_NEW_KEYS = Schema("a batch of keys", list[Annotated[bytes, Meta(min_length=1)]])
_Publish = Callable[[Query, Sequence[bytes], Origin], None]


@dataclass(slots=True)
class _Access:
    """One client's read or write. Its entries change hands only once the lease has ended."""

    lease: Operation
    on_end: Callable[[], None]
    publish: _Publish | None  # For a write that is not yet committed.


class Node:
    def __init__(self, lowlevel: LowLevel, memory: Any) -> None:
        self.name = secrets.token_hex(8)
        self.index = Index(len(memory))
        self._lowlevel = lowlevel
        self._region = lowlevel.engine.register_region(f"store-{self.name}", memory)
        self._open: dict[tuple[Peer, bytes], _Access] = {}  # By the client, and its name for the lease.
        self._verbs: dict[str, Callable[..., None]] = {
            "has": self._has,
            "leased": self._leased,
            "remove": self._remove,
            "labels": self._labels,
            "read": self._read,
            "write": self._write,
            "commit": self._commit,
            "return": self._return,
        }
        lowlevel.serve(self.name, lambda query, verb, *rest: self._verbs[verb](query, *rest))
        lowlevel.on_unlinked.add(self._unlinked)
        lowlevel.membership.on_gap.add(self._drop_labelled)
        lowlevel.metric_set.probes.append(self._readings)

    async def close(self) -> None:
        lowlevel = self._lowlevel
        lowlevel.stop_serving(self.name)
        lowlevel.on_unlinked.discard(self._unlinked)
        lowlevel.membership.on_gap.discard(self._drop_labelled)
        lowlevel.metric_set.probes.remove(self._readings)
        lowlevel.metric_set.count("node_evictions", by=self.index.evictions)
        with contextlib.suppress(ClosedError):  # Closing the engine does the same.
            await lowlevel.engine.unregister(self._region)  # This ends the leases, and waits for them.

    def _readings(self) -> Iterator[Reading]:
        yield "node_keys", (), [len(self.index)]
        yield "node_used_bytes", (), [self.index.used_nbytes]
        yield "node_capacity_bytes", (), [self.index.capacity]
        yield "node_evictions", (), [self.index.evictions]

    def _count_lookups(self, call: str, hits: int, asked: int) -> None:
        self._lowlevel.metric_set.count("node_lookups", call, "hit", by=hits)
        self._lowlevel.metric_set.count("node_lookups", call, "miss", by=asked - hits)

    def _has(self, query: Query, keys: list[bytes], touch: bool) -> None:
        query.answer(sizes := [entry[0] if entry else _MISSING for entry in self.index.find(keys)])
        self._count_lookups("has", len(sizes) - sizes.count(_MISSING), len(sizes))
        if touch:
            self._asked_for(keys)

    def _leased(self, query: Query, keys: list[bytes], lease: float) -> None:
        """The labelled ones that were asked for in the last `lease` seconds."""
        query.answer(list(self.index.labels.asked_within(keys, seconds(lease, "lease"))))

    def _remove(self, query: Query, keys: list[bytes]) -> None:
        query.answer(list(map(self.index.remove, keys)))

    def _labels(self, query: Query, prefix: bytes, start: int) -> None:
        query.answer(self.index.labels.page(prefix, start))

    def _asked_for(self, keys: list[bytes]) -> None:
        self.index.touch(keys)
        self.index.labels.asked_for(keys)

    def _drop_labelled(self) -> None:
        """While the others did not see this node, they may have replaced or removed these values."""
        for key in self.index.labels.every_key():
            self.index.remove(key)

    def _read(self, query: Query, name: bytes, ttl: float, keys: list[bytes], into: object = PLAIN) -> None:
        reader = ORIGIN.check(into)
        for origin in self.index.origins(keys):
            reader.check_load(origin)
        found = self.index.find(keys)
        entries = list(filter(None, found))
        self.index.hold(entries)
        grant = self._lend(query, name, ttl, partial(self.index.release, entries)) if entries else None
        query.answer([grant, found])
        self._count_lookups("read", len(entries), len(found))
        self._asked_for(keys)

    def _write(
        self, query: Query, name: bytes, ttl: float, keys: list[bytes], sizes: list[int], pin: float
    ) -> None:
        if len(_NEW_KEYS.check(keys)) != len(sizes) or not all(
            type(nbytes) is int and nbytes >= 0 for nbytes in sizes
        ):
            raise ProtocolError("the sizes do not match the keys")
        self.index.touch(keys, seconds(pin, "pin"))
        there, room = self.index.find(keys), self.index.allocate(keys, sizes)
        fresh, entries = list(itertools.compress(keys, room)), list(filter(None, room))

        def publish(commit: Query, labels: Sequence[bytes], origin: Origin) -> None:
            firsts = list(map(self.index.insert, fresh, entries, itertools.repeat(origin)))
            for key, label in itertools.compress(zip(fresh, labels, strict=False), firsts):
                self.index.labels.add(key, label)
            commit.answer(firsts)
            self.index.touch(keys, pin)

        grant = self._lend(query, name, ttl, partial(self._free, entries), publish) if entries else None
        results = [entry or ("exists" if old else "full") for entry, old in zip(room, there, strict=True)]
        query.answer([grant, results])

    def _commit(
        self, query: Query, name: bytes, labels: Sequence[bytes] = (), writer: object = PLAIN
    ) -> None:
        origin = ORIGIN.check(writer)
        if not set(map(type, labels)) <= {bytes}:
            raise ProtocolError("a label is not bytes")
        write = self._open.get((query.peer, name))
        if not (write and write.publish):
            raise ExpiredError("the put took too long")
        write.on_end, write.publish = partial(write.publish, query, labels, origin), None
        self._end(query.peer, name)

    def _return(self, query: Query, name: bytes) -> None:
        query.answer(None)
        self._end(query.peer, name)

    def _unlinked(self, peer: Peer) -> None:
        for name in [name for client, name in self._open if client is peer]:
            self._end(peer, name)

    def _lend(
        self, query: Query, name: bytes, ttl: float, undo: Callable[[], None], publish: _Publish | None = None
    ) -> bytes:
        """Open a lease, and give its grant. `undo` is called if that fails, or if it ends with no commit."""
        try:
            if (query.peer, name) in self._open:
                raise ProtocolError("the name of the lease is taken")
            access, on_end = Access.WRITE if publish else Access.READ, partial(self._settle, query.peer, name)
            lease, grant = self._lowlevel.lend(self._region, access, seconds(ttl, "ttl"), on_end)
        except BaseException:
            undo()
            raise
        self._open[query.peer, name] = _Access(lease, undo, publish)
        return grant

    def _end(self, peer: Peer, name: bytes) -> None:
        if access := self._open.get((peer, name)):
            self._lowlevel.end_lease(access.lease)
            self._settle(peer, name)  # Now if it can, so that the client's next query finds the room free.

    def _settle(self, peer: Peer, name: bytes) -> None:
        if (access := self._open.get((peer, name))) and access.lease.ended:
            self._open.pop((peer, name)).on_end()

    def _free(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.index.free(entry)
