"""Copies a node's values to others: all of them before it leaves, and those that have lost a replica."""

import asyncio
import functools
import itertools
import math
from collections.abc import AsyncIterator
from typing import NamedTuple

import numpy

from .._util.threads import in_thread
from ..engine.lowlevel import split_fields
from ..errors import PeerLostError
from . import wire
from .fleet import Fleet
from .formats import Format
from .loans import Loan
from .lookups import Holding, Search
from .node import Node
from .placement import Member, Ranking, host_of
from .reads import borrow
from .session import Session
from .values import Portion
from .wire import Array, Verb
from .writes import Batch, write

_KEYS_AT_A_TIME = 1024
_NBYTES_AT_A_TIME = 64 << 20
# What asking after a key counts for, against the rate of repairs.
_NBYTES_PER_KEY = 1024
_ATTEMPTS = 3


class _Listing(NamedTuple):
    """Some of the node's values. Each array has an item for each."""

    keys: Array
    formats: Array
    families: Array
    sizes: Array
    pins: Array
    ranks: Array
    replicas: Array
    stamps: Array
    labels: Array

    def only(self, rows: Array | slice) -> "_Listing":
        return _Listing(*(column[rows] for column in self))


class Copier:
    """One drain, or one round of repairs. A copy keeps its pin and rank, and evicts only colder values."""

    def __init__(
        self, fleet: Fleet, node: Node, *, rate: float = math.inf, drain_timeout: float = math.inf
    ) -> None:
        """With no `rate`, it drains."""
        self._fleet, self._node, self._rate, self._draining = fleet, node, rate, math.isinf(rate)
        # A silent node must not use up the time of a drain.
        self._search_timeout = min(fleet.lowlevel.liveness, drain_timeout / 4)

    async def drain(self) -> None:
        """Hand over what is in memory, hottest first."""
        pages = [page async for page in self._scan()]
        ids, ranks = map(numpy.concatenate, zip(*pages, strict=True))
        hottest = ids[await in_thread("kvflow-sort", lambda: numpy.argsort(-ranks, kind="stable"))]
        failed = 0
        async for listing in self._listings(hottest):
            for _ in range(_ATTEMPTS):
                if await self._copy(listing):
                    break
            else:
                failed += len(listing.keys)
        if failed:
            raise PeerLostError(
                f"the other nodes did not answer for {failed:,} of them, or no longer list this one"
            )

    async def repair(self) -> bool:
        """Give whether it is done. If not, a node failed on the way."""
        done = True
        async for ids, _ in self._scan():
            async for listing in self._listings(ids):
                done &= await self._copy(listing)
        return done

    async def _scan(self) -> AsyncIterator[tuple[Array, Array]]:
        start = None
        while start != 0:
            answer = self._node.ask(Verb.SCAN, (start or 0, not self._draining))
            (start,), ids, ranks = wire.parse(answer, "<u4", "<u4", "<i4")
            yield ids, ranks
            await asyncio.sleep(0)

    async def _listings(self, ids: Array) -> AsyncIterator[_Listing]:
        """Each has one format, and few enough bytes to keep the order and the rate."""
        most = min(_NBYTES_AT_A_TIME, self._rate / 10)
        for at in range(0, len(ids), _KEYS_AT_A_TIME):
            answer = self._node.ask(Verb.LIST, (), ids[at : at + _KEYS_AT_A_TIME])
            *columns, labels = wire.parse(
                answer, wire.KEY, "<u8", "<u8", "<i8", "<f8", "<i4", "u1", "<u8", bytes
            )
            listing = _Listing(*columns, numpy.array(split_fields(labels), object))  # type: ignore[call-arg]
            steps = (listing.sizes.cumsum() - listing.sizes) // most
            for step, format in dict.fromkeys(zip(steps.tolist(), listing.formats.tolist(), strict=True)):
                yield listing.only((steps == step) & (listing.formats == format))
            await asyncio.sleep(len(listing.keys) * _NBYTES_PER_KEY / self._rate)

    async def _copy(self, listing: _Listing) -> bool:
        """Give whether no node failed or refused."""
        fleet, own = self._fleet, self._node.member
        if self._node.paused:
            raise PeerLostError("it has not yet caught up on the removals that it missed")
        others = tuple(member for member in fleet.working(self._search_timeout) if member != own)
        id, family = int(listing.formats[0]), int(listing.families[0])
        format = Format(id, family, *wire.parse(self._node.ask(Verb.DESCRIBE, (id,)), bytes))
        asking = Session(fleet, self._search_timeout, others)
        search = Search(asking, listing.keys, [family], False)
        await search.everywhere(numpy.arange(len(listing.keys)))
        # A node that is listed but silent has not lost its copies.
        complete = not asking.failed and len(others) + 1 >= len(fleet.members)
        if not (complete or (self._draining and asking.working)):
            return False
        # One that is leaving too may be counting on this one's copy.
        gone = search.leaving.union(asking.failed) if self._draining else set()
        others = tuple(member for member in others if member not in gone)
        session, ranking = (
            Session(fleet, fleet.lowlevel.liveness, others),
            Ranking((*others, own), listing.keys),
        )
        lacking = self._lacking(listing, search.holdings, ranking, others)
        copied, refused = 0, False

        async def send(loan: Loan, _: Array) -> None:
            nonlocal copied, refused

            def source(rows: Array) -> list[Portion]:
                return [Portion(loan.only(numpy.isin(loan.rows, rows)).end())]

            due = numpy.zeros_like(lacking)
            due[loan.rows] = lacking[loan.rows]
            columns = listing.replicas, listing.pins, listing.ranks, listing.stamps
            batch = Batch(
                format,
                listing.keys,
                listing.sizes,
                source,
                *columns,
                listing.labels.tolist(),
                own.id,
            )
            results = await write(session, batch, ranking, due)
            copied += int((listing.sizes * (lacking - due))[results == wire.STORED].sum())
            refused |= wire.FAILED in results[loan.rows]

        rows = numpy.flatnonzero(lacking)
        if len(rows):
            lend = functools.partial(borrow, session, own, listing.keys, rows, format, send, exporting=True)
            await session.visit({own: lend})
        fleet.lowlevel.metric_set.count(
            "node_copied_bytes", "drain" if self._draining else "repair", by=copied
        )
        await asyncio.sleep(copied / self._rate)
        return not (session.failed or refused)

    def _lacking(
        self, listing: _Listing, holdings: list[Holding], ranking: Ranking, others: tuple[Member, ...]
    ) -> Array:
        """How many copies of each value this node is to make. It tells `ranking` where the others lie."""
        own, lacking = self._node.member, numpy.zeros(len(holdings), int)
        staying = () if self._draining else (own,)
        hosts = len(set(map(host_of, (*others, *staying))))
        ranking.exclude(own)
        for holding in set(holdings):
            rows = numpy.fromiter(itertools.compress(itertools.count(), map(holding.__eq__, holdings)), int)
            holders = [each for each, format in holding if format.id == listing.formats[0] and each in others]
            for member in (*holders, *staying):
                ranking.exclude(member, rows)
                ranking.count_copy(member, rows)
            # Of the nodes that have a value, the one with the lowest name repairs it.
            if self._draining or all(own.name < member.name for member in holders):
                wanted, have = listing.replicas[rows].astype(int), (*holders, *staying)
                copies = numpy.minimum(wanted, len(others) + len(staying)) - len(have)
                spread = numpy.minimum(wanted, hosts) - len(set(map(host_of, have)))
                lacking[rows] = numpy.maximum(copies, spread).clip(0)
        return lacking
