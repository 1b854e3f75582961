"""The calls that use other engines' tickets: fetch, deliver, decline and renew."""

import itertools
import math
import operator
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from ..._native import Call, Operation, Plan
from ..._util.time import deadline, seconds
from ...errors import ExpiredError, InvalidArgumentError, KVFlowError, ProtocolError
from ...memory.coverage import check_handoff, cover, overlap, shared_heads
from ...memory.resharding import Side, add_share
from ...memory.selection import Selection
from ...metrics import MetricSet
from ..connections import ConnectionManager
from ..operations import Operations
from ..ordering import events_in
from ..registrations import Registrations
from ..transfers import Transfer
from . import wire
from .errand import Errand, Stop
from .groups import own_selections, paired
from .overlaps import check_apart, check_destinations, side_of
from .wire import Waiver

_MAX_READERS = 65536
_SECONDS_PER_CALL = 150e-6
_CALLS = {"fetching": "fetch", "delivering": "deliver", "declining": "decline", "renewing": "renew"}


class _Leg(NamedTuple):
    """One transfer of a call: one cache, to or from one ticket's issuer."""

    stop: Stop
    src: Side
    dst: Side


class Claimant:
    def __init__(
        self,
        operations: Operations,
        connections: ConnectionManager,
        registrations: Registrations,
        metric_set: MetricSet,
    ) -> None:
        self._metric_set = metric_set
        self._registrations = registrations
        self._operations = operations
        self._core = operations.core
        self._connections = connections

    async def fetch(
        self, tickets: object, into: object, reader: object, timeout: float | None, stream: object
    ) -> Transfer:
        started, selections = time.perf_counter(), own_selections(into, self._core)
        seat = _default_seat(selections) if reader is None else _seat(reader)
        async with self._errand(
            "fetching", tickets, timeout, wire.waiving(seat, Waiver.FETCH_FAILED), refused_too=True
        ) as errand:
            check_destinations(selections)
            await errand.wait_for_streams(events_in(stream))
            # A pipeline stage may have no layer of some cache.
            whole_model = any(selection.cache._geometry.whole_model for selection in selections)
            needed = bool if whole_model else self._registrations.has
            groups = paired(selections, await errand.claim(wire.fetching(seat)), needed)
            # All of a request's readers draw the same number, and add their own.
            spread = zlib.crc32(min(stop.key for stop in errand.stops)) + seat[0]
            pulls = [
                pull
                for selection, parts in zip(selections, groups, strict=True)
                for pull in self._pulls(errand.stops, parts, selection, spread)
            ]
            _check_own_sources([leg for leg in pulls if leg.stop.in_process], pulls)
            moved = await self._move(errand, self._core.pull, pulls)
            for stop in errand.stops:
                errand.settle(stop)
        return _summed(moved, errand, started)

    async def deliver(
        self, source: object, tickets: object, timeout: float | None, stream: object
    ) -> Transfer:
        started, selections = time.perf_counter(), own_selections(source, self._core)
        async with self._errand(
            "delivering", tickets, timeout, wire.waiving((0, 1), Waiver.DELIVERY_FAILED)
        ) as errand:
            await errand.wait_for_streams(events_in(stream))
            # A pipeline stage may have no layer of some cache. The reservation waits for whoever does.
            groups = paired(
                selections, await errand.claim(wire.delivering(selections)), self._registrations.has
            )
            pushes = [
                push
                for selection, parts in zip(selections, groups, strict=True)
                for push in self._pushes(errand, selection, parts)
            ]
            _check_own_sources(pushes, [leg for leg in pushes if leg.stop.in_process])
            _check_reservations(pushes)
            moved = await self._move(errand, self._core.push, pushes)
            await errand.run(
                [
                    (stop, partial(errand.call, stop, Call.ARRIVED, wire.arriving(wire.claim_id(stop.reply))))
                    for stop in errand.stops
                    if stop.reply and not stop.settled
                ]
            )
            for stop in errand.stops:
                errand.settle(stop)
        return _summed(moved, errand, started)

    async def decline(self, tickets: object, reader: object, timeout: float | None) -> None:
        waiver = wire.waiving(_seat(reader), Waiver.DECLINED)
        async with self._errand("declining", tickets, timeout) as errand:
            await errand.tell_all(Call.WAIVE, waiver)

    async def renew(self, tickets: object, ttl: float, timeout: float | None) -> None:
        renewal = wire.renewing(seconds(ttl, "ttl", positive=True))
        async with self._errand("renewing", tickets, timeout) as errand:
            await errand.tell_all(Call.RENEW, renewal)

    @asynccontextmanager
    async def _errand(
        self,
        doing: str,
        tickets: object,
        timeout: float | None,
        waiver: bytes | None = None,
        *,
        refused_too: bool = False,
    ) -> AsyncIterator[Errand]:
        limit = self._operations.timeout(timeout)
        errand = Errand(self._operations, self._connections, tickets)
        try:
            with self._metric_set.timing("ticket_call", _CALLS[doing]):
                async with deadline(limit, lambda: errand.stage):
                    await errand.reach()
                    await self._operations.make_way(_SECONDS_PER_CALL)
                    yield errand
        except BaseException as error:
            errand.abandon(error, waiver, refused_too=refused_too)
            if isinstance(error, KVFlowError):
                raise error._during(doing, peer=error.peer, name=error.name) from error.__cause__
            raise

    async def _move(self, errand: Errand, way: Callable[..., Operation], legs: list[_Leg]) -> list[Operation]:
        needed = {leg.stop.number for leg in legs}
        for stop in errand.stops:
            if stop.number not in needed:
                errand.settle(stop)
        return await errand.run(
            [
                (stop, partial(way, stop.link, src.grant, src.plan, dst.grant, dst.plan, b"", math.inf))
                for stop, src, dst in legs
            ]
        )

    def _pulls(
        self, stops: list[Stop], parts: dict[int, wire.Part], into: Selection, spread: int
    ) -> Iterator[_Leg]:
        sources = tuple(part.holding for part in parts.values())
        # Only its remainder by a count of replicas matters, and a small number keeps the cache small.
        spread %= math.lcm(*(shard.copies for source in sources if (shard := source.geometry.layout.shard)))
        shares = cover(into._holding, sources, spread)
        for index, (number, part) in enumerate(parts.items()):
            if part.grant is None:
                raise ProtocolError("the issuer granted the claim, but opened no blocks")
            if ours := [share for share in shares if share.source == index]:
                src, dst = Side(part.holding, part.grant, part.blocks, Plan()), side_of(into)
                for share in ours:
                    add_share(src, dst, share.layers, share.heads, share.tokens)
                yield _Leg(stops[number], src, dst)

    def _pushes(self, errand: Errand, source: Selection, parts: dict[int, wire.Part]) -> Iterator[_Leg]:
        geometry, shard = source._holding.geometry, source.cache.layout.shard
        for number, part in parts.items():
            stop = errand.stops[number]
            check_handoff(geometry, part.holding.geometry, part.holding.layers)
            heads = shared_heads(geometry, part.holding.geometry)
            tokens = overlap(source.tokens, part.holding.tokens)
            if part.grant is None:
                wanted = (
                    tokens and heads != range(0) and not set(source.layers).isdisjoint(part.holding.layers)
                )
                if wanted and not (part.ours == b"done" and shard and shard.copies > 1):
                    ending = part.ours.decode(errors="replace")
                    raise errand.blame(stop, ExpiredError(f"the reservation has ended ({ending})"))
            elif layers := tuple(itertools.compress(source.layers, part.ours)):
                src, dst = side_of(source), Side(part.holding, part.grant, part.blocks, Plan())
                add_share(src, dst, layers, heads, tokens)
                yield _Leg(stop, src, dst)


def _check_own_sources(reading: list[_Leg], writing: list[_Leg]) -> None:
    """The first read this process's memory, and the second write to it."""
    pairs = ((one.src, other.dst) for one in reading for other in writing)
    check_apart(pairs, "the source blocks and the destination blocks")


def _check_reservations(pushes: list[_Leg]) -> None:
    """Each was checked when it was made, but not against its issuer's others."""
    by_issuer: dict[int, list[_Leg]] = {}
    for leg in pushes:
        by_issuer.setdefault(leg.stop.link, []).append(leg)
    for legs in by_issuer.values():
        pairs = itertools.combinations(legs, 2)
        check_apart(((a.dst, b.dst) for a, b in pairs if a.stop is not b.stop), "two of the reservations")


def _default_seat(selections: list[Selection]) -> wire.Seat:
    shards = (selection.cache.layout.shard for selection in selections)
    return next(((shard.rank, shard.size) for shard in shards if shard), (0, 1))


def _seat(reader: Any) -> wire.Seat:
    try:
        index, count = map(operator.index, reader)
        if 0 <= index < count <= _MAX_READERS:
            return index, count
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"reader must be (index, count), with 0 <= index < count <= {_MAX_READERS:,}, not {reader!r}"
    )


def _summed(moved: list[Operation], errand: Errand, started: float) -> Transfer:
    transport = moved[0].transport if moved else errand.stops[0].peer.transport
    return Transfer(sum(operation.nbytes for operation in moved), time.perf_counter() - started, transport)
