"""One request on a prefill rank: SGLang's `KVSender`, on `deliver`."""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._util.time import deadline
from ...engine.lowlevel import StreamEvents
from ...errors import ExpiredError, InvalidArgumentError
from ..common.stats import Stats
from .caches import Indices, flat
from .messages import Want
from .polls import SUCCESS, TRANSFERRING, WAITING_FOR_INPUT, Polled
from .prefill import Prefill, Room


class _Chunk(NamedTuple):
    pages: Indices
    states: Sequence[Any] | None
    stream: StreamEvents
    computed: Any  # An event of torch's, if a forward pass may still be writing the pages.


class TransferMetric(NamedTuple):
    """What SGLang's own histograms of size, latency and speed take."""

    transfer_latency_s: float
    transfer_total_bytes: int
    alloc_latency_s: None = None


class Sender(Polled):
    _next_send_wait_event: Any = None  # SGLang sets it before a `send`.

    def __init__(
        self,
        mgr: Any,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
    ) -> None:
        self.kv_mgr = mgr
        self._prefill: Prefill = mgr.node
        super().__init__(self._prefill, bootstrap_room)
        self._room: Room | None = None
        self._want: Want | None = None
        self._bootstrapped = threading.Event()  # Or failed.
        self._chunks: asyncio.Queue[_Chunk] = asyncio.Queue()
        self._aux, self._sent_all = 0, False
        self._nbytes, self._seconds = 0, 0.0
        self._start(self._serve(placed=req_has_disagg_prefill_dp_rank))

    def poll_pp_consensus(self) -> int:
        """Decode tells the first stage last that it has reserved, and tells it how every stage did."""
        return self.poll()

    poll_pp_release = poll_pp_consensus

    def pop_decode_prefix_len(self) -> int:
        self._bootstrapped.wait()  # A later stage may have decode's message in its mailbox, still unread.
        return self._want.cached_tokens if self._want else 0

    def init(self, num_kv_indices: int, aux_index: int = 0) -> None:
        self._aux = aux_index
        if self._want and self._want.pages != num_kv_indices:
            self.fail(f"the prompt has {num_kv_indices} pages on prefill, and {self._want.pages} on decode")

    def send(
        self, kv_indices: Indices, state_indices: Sequence[Any] | None = None, num_kv_tokens: int = 0
    ) -> None:
        self._sent_all = state_indices is not None
        computed, self._next_send_wait_event = self._next_send_wait_event, None
        if self._failure is None:
            self._uses_memory = True
            chunk = _Chunk(kv_indices, state_indices, self._prefill.caches.after_stream(), computed)
            self._prefill.loop.call_soon_threadsafe(self._chunks.put_nowait, chunk)

    def clear(self) -> None:
        # With no failure, all has arrived, though a later stage may not have heard so yet.
        if self._failure is not None or not self._sent_all:
            super().clear()

    def get_transfer_metric(self) -> TransferMetric:
        return TransferMetric(self._seconds, self._nbytes)

    async def _serve(self, placed: bool) -> None:
        prefill = self._prefill
        room = prefill.room(self.bootstrap_room)
        if room.failure:
            return self.fail(*room.failure)
        if room.sender:
            raise InvalidArgumentError(f"another request has room {room.number}")
        self._room, room.sender = room, self
        room.expiry.cancel()
        async with deadline(prefill.patience, lambda: "waiting for decode to reserve its pages"):
            if not placed:
                await prefill.place(room.number)
            await room.all_wanted.wait()
        wants = list(room.wants.values())
        if len({(want.cached_tokens, want.pages) for want in wants}) > 1:
            raise InvalidArgumentError("decode's ranks want different pages")
        self._want, self._state = wants[0], WAITING_FOR_INPUT
        self._bootstrapped.set()
        try:
            await self._deliver(wants)
        except ExpiredError:
            await self._wait_for_the_cause()
            raise
        if prefill.rank.stage == 0 and prefill.rank.stages > 1:
            async with deadline(prefill.patience, lambda: "waiting for the other stages' KV to arrive"):
                await room.all_arrived.wait()
        self._state = SUCCESS

    async def _deliver(self, wants: list[Want]) -> None:
        caches, tickets = self._prefill.caches, [want.ticket for want in wants]
        state_rows = {name: count for want in wants for name, count in want.state_rows.items()}
        sent, last = 0, False
        while not last:
            chunk = await self._chunks.get()
            self._state = TRANSFERRING
            # SGLang gives the states with its last chunk alone, and a list even if there are none.
            if last := chunk.states is not None:
                states = caches.state_rows(chunk.states, state_rows)
                selections = caches.select(chunk.pages, sent, flat(self._aux), states)
            else:
                selections = caches.select(chunk.pages, sent)
            if chunk.computed is not None:
                await asyncio.to_thread(chunk.computed.synchronize)
            transfer = await self._prefill.engine.deliver(selections, tickets, stream=chunk.stream)
            sent += len(chunk.pages)
            self._nbytes += transfer.nbytes
            self._seconds += transfer.seconds

    def _ended(self) -> None:
        self._bootstrapped.set()
        stats, room = Stats(), self._room
        if self._state == SUCCESS:
            stats.record("handoff_send", self._nbytes, self._seconds)
        elif self._counts_as_failure:
            stats.record_failure("handoff_send")
        if room and self._state == SUCCESS and not room.failure:
            self._prefill.close(room)
        elif room and self._failure:
            self._prefill.fail(room, self._failure)
        self._prefill.observe(stats)
