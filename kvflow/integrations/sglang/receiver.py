"""One request on a decode rank: SGLang's `KVReceiver`, on `reserve`."""

import asyncio
import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp

from ..._util.tasks import together
from ...control.address import Address, parse_address
from ...engine.handoff.handles import Reservation
from ...engine.lowlevel import StreamEvents
from ...errors import InvalidArgumentError, KVFlowError
from ..common.stats import Stats
from .caches import Indices, flat, nbytes_in
from .decode import Decode, Route
from .messages import Arrived, Cancel, Want
from .polls import FAILED, SUCCESS, TRANSFERRING, WAITING_FOR_INPUT, Polled

ANY_RANK = -1  # For `init`, if the request does not say which of prefill's ranks has it.


class _Destination(NamedTuple):
    pages: Indices
    aux: int
    states: Sequence[Any] | None
    cached_tokens: int


class Receiver(Polled):
    # SGLang reads these, for features of its own back ends.
    require_staging = supports_host_destination = abort_notified = False
    request: Any = None  # SGLang's.

    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int) -> None:
        self.kv_mgr, self._address = mgr, bootstrap_addr
        self._decode: Decode = mgr.node
        super().__init__(self._decode, bootstrap_room)
        self._destinations: asyncio.Queue[_Destination] = asyncio.Queue()
        self._dp: int | None = None
        self._route: Route | None = None
        self._slot: Reservation | None = None
        self._nbytes, self._reserved_at = 0, 0.0

    def init(self, prefill_dp_rank: int) -> None:
        self._dp = None if prefill_dp_rank == ANY_RANK else prefill_dp_rank
        self._start(self._serve())

    def send_metadata(
        self,
        kv_indices: Indices,
        aux_index: int,
        state_indices: Sequence[Any] | None = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self._failure is None:
            self._uses_memory, self._state = True, TRANSFERRING
            destination = _Destination(kv_indices, aux_index, state_indices, decode_prefix_len or 0)
            self._decode.loop.call_soon_threadsafe(self._destinations.put_nowait, destination)

    def poll(self) -> int:
        # A reservation ends natively, so this does not wait for the loop's thread to be given the GIL.
        if self._slot is not None and self._slot.outcome == "done":
            return FAILED if self.failed_by_requested_abort() else SUCCESS
        return self._state if self._failure is None else FAILED

    async def recompute(self, request: dict[str, Any]) -> None:
        """Have prefill compute a retracted request again. No router takes part in that."""
        if not self._route:
            return
        server = Address(parse_address(self._address).host, self._route.member.http_port)
        timeout = aiohttp.ClientTimeout(total=self._decode.patience)
        try:
            async with aiohttp.request(
                "POST", f"http://{server}/generate", json=request, timeout=timeout, raise_for_status=True
            ) as reply:
                await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            self.fail(f"prefill did not compute the retracted request again: {error!r}")

    async def _serve(self) -> None:
        decode, room = self._decode, self.bootstrap_room
        route = self._route = decode.routed[self] = await decode.route(self._address, room, self._dp)
        if self.request:  # If it is retracted, that rank computes it again, and is not asked for.
            self.request.disagg_prefill_dp_rank = route.member.rank.dp
        if route.mismatch:
            raise InvalidArgumentError(route.mismatch)
        self._state = WAITING_FOR_INPUT
        pages, aux, payloads, cached_tokens = await self._destinations.get()
        states = decode.caches.state_rows(payloads)
        selections = decode.caches.select(pages, 0, flat(aux), states)
        self._nbytes, self._reserved_at = nbytes_in(selections), time.perf_counter()
        # SGLang has waited for whatever used these pages before.
        slot = self._slot = decode.engine.reserve(selections, ttl=decode.patience, stream=StreamEvents())
        decode.reserved[slot.ticket] = self
        counts = {name: len(rows) for name, rows in states.items()}
        want = Want(room, decode.rank, slot.ticket, cached_tokens, len(pages), counts)
        try:
            # SGLang starts all stages on the word of the first.
            for peers in filter(None, (route.peers[len(route.stages[0]) :], route.stages[0])):
                await together(functools.partial(decode.send, peer, want) for peer in peers)
            await slot
        except KVFlowError:
            if slot.outcome == "failed":
                await self._wait_for_the_cause()
            raise
        finally:
            await slot.revoke()

    def _ended(self) -> None:
        decode, route, slot, stats = self._decode, self._route, self._slot, Stats()
        decode.routed.pop(self, None)
        if slot:
            del decode.reserved[slot.ticket]
        if route and slot and slot.outcome == "done":
            stats.record("handoff_load", self._nbytes, time.perf_counter() - self._reserved_at)
            for peer in route.stages[0] if len(route.stages) > 1 else ():
                decode.tell(peer, Arrived(self.bootstrap_room))
        elif self._failure:
            if self._counts_as_failure:
                stats.record_failure("handoff_load")
            cancel = Cancel(self.bootstrap_room, slot.ticket if slot else None, self._failure)
            if route:
                for peer in route.peers:
                    decode.tell(peer, cancel)
            elif self._failure.aborted:
                decode.tasks.start(decode.cancel(self._address, self._dp, cancel))
        decode.observe(stats)
