"""Makes this engine's offers and reservations. From then on they are served, and end, natively."""

import asyncio
import logging
from collections.abc import Callable

from ..._native import Operation
from ..._native.binding import Manifest, open_lease
from ..._util.log import Throttle
from ..._util.time import seconds
from ...errors import KVFlowError
from ...memory.selection import Selection
from ..operations import Operations
from ..ordering import events_in
from .handles import Offer, Reservation
from .overlaps import check_destinations
from .selections import layer_positions, manifest_of, own_selections
from .tickets import format_ticket, quoted_key


class Issuer:
    def __init__(self, operations: Operations, endpoint: Callable[[], str]) -> None:
        self._endpoint = endpoint
        self._operations = operations
        self._reservations: dict[bytes, Reservation] = {}
        self._expiries = Throttle(logging.INFO)

    def offer(self, given: object, ttl: float, key: str | None, stream: object) -> Offer:
        selections = own_selections(given, self._operations.core)
        return Offer(self._operations, *self._open(selections, [], ttl, key, stream))

    def reserve(self, given: object, ttl: float, key: str | None, stream: object) -> Reservation:
        selections = own_selections(given, self._operations.core)
        check_destinations(selections)
        wanted = list(map(manifest_of, selections))
        slot = Reservation(self._operations, *self._open(selections, wanted, ttl, key, stream), selections)
        if slot.outcome is None:
            self._reservations[slot._key] = slot
            # A future's callback runs a turn later, and so after `layer_arrived` for the last layer.
            ended = asyncio.get_running_loop().create_future()
            ended.add_done_callback(lambda _: self._reservations.pop(slot._key, None))
            slot._operation.wake(ended)
        return slot

    def layer_arrived(self, _: int, name: int, key: bytes, __: KVFlowError | None) -> None:
        self._reservations[key]._arrived(name)

    def expired(self, _: int, blocks: int, kind: bytes, __: KVFlowError | None) -> None:
        self._expiries.log("one %s expired, and let go of %d blocks", kind.decode(), blocks)

    def _open(
        self, selections: list[Selection], wanted: list[Manifest], ttl: float, key: str | None, stream: object
    ) -> tuple[Operation, str]:
        quoted, ttl = quoted_key(key), seconds(ttl, "ttl", positive=True)
        held = []
        for selection in selections:
            cache, (geometry, layers, tokens) = selection.cache, selection._holding
            positions = layer_positions(geometry, layers)
            held.append((cache._grant, selection._blocks, cache.name, tokens, positions))
        try:
            operation = open_lease(
                self._operations.core, quoted.encode(), held, wanted, ttl, events_in(stream) or ()
            )
        except KVFlowError as error:
            doing, cache = "reserving" if wanted else "offering", selections[0].cache
            under = "" if key is None else f" under key {key!r}"
            raise error._during(f"{doing} {cache}{under}", name=cache.name) from error.__cause__
        return operation, format_ticket(self._endpoint(), quoted)
