"""A member's share of the store. Clients move the bytes themselves, under grants that it can take back."""

import asyncio
import contextlib
import itertools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from .._util.schema import Schema
from .._util.time import seconds
from ..engine.lowlevel import Access, Grant, LowLevel, Query
from ..engine.peer import Peer
from ..errors import ClosedError, ExpiredError, ProtocolError
from ..metrics import Reading
from .index import Entry, Index
from .origins import ORIGIN, PLAIN

_MISSING = -1
_NEW_KEYS = Schema("a batch of keys", list[Annotated[bytes, Meta(min_length=1)]])


@dataclass(slots=True)
class _Loan:
    """Entries that one client is reading or writing."""

    grant: Grant
    entries: list[Entry]
    keys: list[bytes] | None  # The whole batch's, for a writer.
    fresh: list[bytes]
    pin: float = 0
    timer: asyncio.TimerHandle | None = None


class Node:
    def __init__(self, lowlevel: LowLevel, memory: Any) -> None:
        self.name = secrets.token_hex(8)
        self.index = Index(len(memory))
        self._lowlevel = lowlevel
        self._region = lowlevel.engine.register_region(f"store-{self.name}", memory)
        self._loans: dict[tuple[Peer, bytes], _Loan] = {}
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
        for loan in self._loans.values():
            if loan.timer:
                loan.timer.cancel()
        self._loans.clear()
        with contextlib.suppress(ClosedError):  # Closing the engine does the same.
            await lowlevel.engine.unregister(self._region)  # This revokes the loans, and waits for them.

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
        """They may be replaced or removed while the others do not see this node."""
        for key in self.index.labels.every_key():
            self.index.remove(key)

    def _read(self, query: Query, name: bytes, ttl: float, keys: list[bytes], into: object = PLAIN) -> None:
        reader = ORIGIN.check(into)
        for origin in self.index.origins(keys):
            reader.check_load(origin)
        found = self.index.find(keys)
        entries = list(filter(None, found))
        loan = self._lend(query, name, ttl, Access.READ, entries)
        self.index.hold(entries)
        query.answer([loan and loan.grant.encode(), found])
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
        entries = list(filter(None, room))
        try:
            loan = self._lend(query, name, ttl, Access.WRITE, entries)
        except BaseException:
            self._free(entries)
            raise
        if loan:
            loan.keys, loan.pin = keys, pin
            loan.fresh = [key for key, entry in zip(keys, room, strict=True) if entry]
        query.answer(
            [
                loan and loan.grant.encode(),
                [entry or ("exists" if old else "full") for entry, old in zip(room, there, strict=True)],
            ]
        )

    def _commit(
        self, query: Query, name: bytes, labels: Sequence[bytes] = (), writer: object = PLAIN
    ) -> None:
        def publish(loan: _Loan) -> None:
            firsts = list(map(self.index.insert, loan.fresh, loan.entries, itertools.repeat(origin)))
            for key, label, first in zip(loan.fresh, labels, firsts, strict=False):
                if first:
                    self.index.labels.add(key, label)
            query.answer(firsts)
            self.index.touch(loan.keys or (), loan.pin)

        origin = ORIGIN.check(writer)
        if not set(map(type, labels)) <= {bytes}:
            raise ProtocolError("a label is not bytes")
        if (query.peer, name) not in self._loans:
            raise ExpiredError("the put took too long")
        self._take_back((query.peer, name), publish)

    def _return(self, query: Query, name: bytes) -> None:
        query.answer(None)
        self._take_back((query.peer, name))

    def _unlinked(self, peer: Peer) -> None:
        for name in [name for name in self._loans if name[0] is peer]:
            self._take_back(name)

    def _lend(
        self, query: Query, name: bytes, ttl: float, access: Access, entries: list[Entry]
    ) -> _Loan | None:
        if not entries:
            return None
        if (query.peer, name) in self._loans:
            raise ProtocolError("the name of the loan is taken")
        ttl = seconds(ttl, "ttl")
        loan = self._loans[query.peer, name] = _Loan(
            self._lowlevel.lend(self._region, access), entries, None, []
        )
        if math.isfinite(ttl):
            loan.timer = asyncio.get_running_loop().call_later(ttl, self._take_back, (query.peer, name))
        return loan

    def _take_back(self, name: tuple[Peer, bytes], then: Callable[[_Loan], None] | None = None) -> None:
        """Its room changes hands only once nothing touches it on the client's behalf."""
        if name not in self._loans:
            return
        loan = self._loans.pop(name)
        if loan.timer:
            loan.timer.cancel()
        self._lowlevel.take_back(loan.grant, lambda: (then or self._abandon)(loan))

    def _abandon(self, loan: _Loan) -> None:
        self.index.let_go(loan.entries) if loan.keys is None else self._free(loan.entries)

    def _free(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.index.free(entry)
