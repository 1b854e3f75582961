"""The calls that use tickets: fetch, deliver, decline and renew."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._native import Call, ReleaseReason, encode_renew, encode_waive
from ..._util.time import seconds
from ...errors import InvalidArgumentError, KVFlowError
from ...memory.selection import Selection
from ...metrics import MetricSet
from ..connections import ConnectionManager
from ..operations import Operations
from ..ordering import events_in
from ..registrations import Registrations
from ..transfers import Transfer
from .overlaps import check_destinations
from .planning import plan_delivery, plan_fetch
from .selections import manifest_of, own_selections
from .ticket_call import ReaderId, TicketCall

_MAX_READERS = 65536
_ONLY_READER = 0, 1


class Claimant:
    def __init__(
        self,
        operations: Operations,
        connections: ConnectionManager,
        registrations: Registrations,
        metric_set: MetricSet,
    ) -> None:
        self._operations = operations
        self._core = operations.core
        self._connections = connections
        self._is_registered = registrations.has
        self._metric_set = metric_set

    async def fetch(
        self, tickets: object, into: object, reader: object, timeout: float | None, stream: object
    ) -> Transfer:
        selections = own_selections(into, self._core)
        reader_id = _default_reader(selections) if reader is None else _reader_id(reader)
        call = TicketCall(self._operations, self._connections, tickets, timeout)
        try:
            with self._metric_set.timing("ticket_call", "fetch"):
                await call.link()
                check_destinations(selections)
                answers = await call.claim(reader_id, (), events_in(stream))
                pulls = plan_fetch(selections, answers, reader_id[0], self._is_registered)
                await call.move(self._core.pull, pulls)
                return call.settle()
        except BaseException as error:
            call.abandon(error)
            # A reader uses a ticket up even if it was never granted a claim.
            ungranted = [target for target in call.targets if not target.reply]
            call.waive(ungranted, reader_id, ReleaseReason.FETCH_FAILED)
            if isinstance(error, KVFlowError):
                raise _failed("fetching", error) from error.__cause__
            raise

    async def deliver(
        self, source: object, tickets: object, timeout: float | None, stream: object
    ) -> Transfer:
        selections = own_selections(source, self._core)
        call = TicketCall(self._operations, self._connections, tickets, timeout)
        try:
            with self._metric_set.timing("ticket_call", "deliver"):
                await call.link()
                manifests = list(map(manifest_of, selections))
                answers = await call.claim(_ONLY_READER, manifests, events_in(stream))
                pushes = plan_delivery(selections, answers, self._is_registered)
                await call.move(self._core.push, pushes)
                await call.confirm_arrival()
                return call.settle()
        except BaseException as error:
            call.abandon(error)
            # A reservation that refused the claim stays as it was.
            unasked = [target for target in call.targets if not target.claim]
            call.waive(unasked, _ONLY_READER, ReleaseReason.DELIVERY_FAILED)
            if isinstance(error, KVFlowError):
                raise _failed("delivering", error) from error.__cause__
            raise

    async def decline(self, tickets: object, reader: object, timeout: float | None) -> None:
        encode = partial(encode_waive, reader=_reader_id(reader), reason=ReleaseReason.DECLINED)
        await self._tell("decline", tickets, timeout, Call.WAIVE, encode)

    async def renew(self, tickets: object, ttl: float, timeout: float | None) -> None:
        encode = partial(encode_renew, ttl=seconds(ttl, "ttl", positive=True))
        await self._tell("renew", tickets, timeout, Call.RENEW, encode)

    async def _tell(
        self, name: str, tickets: object, timeout: float | None, kind: Call, encode: Callable[[bytes], bytes]
    ) -> None:
        call = TicketCall(self._operations, self._connections, tickets, timeout)
        try:
            with self._metric_set.timing("ticket_call", name):
                await call.link()
                await call.tell_all(kind, encode)
        except KVFlowError as error:
            raise _failed("declining" if kind is Call.WAIVE else "renewing", error) from error.__cause__


def _failed(doing: str, error: KVFlowError) -> KVFlowError:
    return error._during(doing, peer=error.peer, name=error.name)


def _default_reader(selections: list[Selection]) -> ReaderId:
    for selection in selections:
        if shard := selection._holding.geometry.layout.shard:
            return shard.rank, shard.size
    return _ONLY_READER


def _reader_id(reader: Any) -> ReaderId:
    try:
        index, count = map(operator.index, reader)
        if 0 <= index < count <= _MAX_READERS:
            return index, count
    except (TypeError, ValueError):
        pass
    raise InvalidArgumentError(
        f"reader must be (index, count), with 0 <= index < count <= {_MAX_READERS:,}, not {reader!r}"
    )
