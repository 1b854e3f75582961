"""A worker's half: moves the bytes, and reports each load and hold once, when its blocks are left alone."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ... import blocking
from ..._util.log import Throttle, log
from ...control.address import parse_address
from ...engine.lowlevel import parse_ticket
from ...errors import (
    AccessDeniedError,
    CapacityError,
    InvalidArgumentError,
    KVFlowError,
    PeerLostError,
    ProtocolError,
)
from ...memory.selection import Selection
from ..common.stats import Stats
from ..common.store import opened
from .caches import GroupCache, Model, split_by_heads
from .groups import KVCacheGroup, Span
from .metadata import Fetch, Hold, Prefix, Report, StepMetadata, WorkerInfo
from .options import STORE_NAMESPACE, Options
from .refusals import Refusal, incompatible, needs_new_prefill
from .transfers import Ended, Result, Transfers

_LOOPBACK_ADVICE = (
    "; prefill listens on loopback, so if decode is on another host, give both one KVFLOW_SECRET, and set "
    'VLLM_HOST_IP or "listen" to an address of prefill\'s that decode can reach'
)
# The models, layouts, transports, secrets or versions differ, so the next hand-off would fail too.
_PERMANENT = InvalidArgumentError, AccessDeniedError, ProtocolError


class WorkerRank(NamedTuple):
    """A worker's place among the `size` that serve one scheduler, in one of a server's replicas."""

    rank: int
    size: int
    replica: int = 0


class _Loading(NamedTuple):
    load: Fetch | Prefix
    call: blocking.Call[None] | None  # None if it could not be started.


class Worker:
    """vLLM may merge the reports of the `steps_in_flight` that it schedules before it reads any."""

    def __init__(
        self, options: Options, groups: list[KVCacheGroup], worker: WorkerRank, steps_in_flight: int = 1
    ) -> None:
        self.stats = Stats()
        self._options, self._groups, self._reader = options, groups, (worker.rank, worker.size)
        self._caches: list[tuple[int, GroupCache]] = []  # Each with the number of its group.
        self._weights, self._can_prefill = "", True
        self._loads: dict[str, _Loading] = {}
        self._memory: tuple[Mapping[str, Any], Model] | None = None
        self._unregistered = False
        # A cause that is found between two steps belongs to the second.
        self._steps, self._steps_to_hear_a_cause = 0, steps_in_flight + 1
        self._failed: dict[str, tuple[int, list[int]]] = {}  # The step that reports each, and its blocks.
        self._holds = Counter[str]()  # By request: how many of its transfers have not ended.
        self._saving: dict[str, int] = {}  # By request: its blocks that are being saved.
        self._save_failures = Throttle(logging.WARNING)
        stack, number = contextlib.ExitStack(), worker.replica * worker.size + worker.rank
        self._engine, self._store = stack.enter_context(opened(options, STORE_NAMESPACE, number, quiet=True))
        self._transfers = Transfers(self._engine, self._store)
        self.close = stack.close

    def register(self, kv_caches: Mapping[str, Any], model: Model) -> None:
        self._weights, self._can_prefill = model.identity.weights, model.can_prefill
        self._memory, self._caches, self._unregistered = (kv_caches, model), [], False
        for number, group in enumerate(self._groups):
            for heads, part in split_by_heads(group, model).items():
                cache = GroupCache(self._engine, f"group {number}, {heads} heads", part, kv_caches, model)
                self._caches.append((number, cache))
                log.info("Serving %s at %s", cache.cache.layout, self._engine.address)

    def unregister(self) -> None:
        """Until `restore`, nothing touches the tensors, no peer has them mapped, and every load fails."""
        if not self._unregistered:
            self._unregistered = True
            for _, each in self._caches:
                self._engine.unregister(each.cache)

    def restore(self) -> None:
        if self._unregistered and self._memory:
            self.register(*self._memory)

    def info(self) -> WorkerInfo:
        layouts = [each.cache.layout for _, each in self._caches]
        return WorkerInfo(self._engine.endpoint, self._weights, layouts, self._can_prefill)

    def start(self, metadata: StepMetadata) -> None:
        """Call this on the model's thread: work on a device is ordered after that thread's stream."""
        self._steps += 1
        for name, hold in metadata.holds.items():
            self._hold(name, hold)
        for name, load in metadata.loads.items():
            self._loads[name] = _Loading(load, self._load(name, load))

    def poll(self, finished: Iterable[str]) -> Report:
        """Say what has ended since the last call. Loads for `finished` requests are cut short.

        A failure's cause comes some steps ahead of it, so that the scheduler acts on it before vLLM does.
        """
        for name in finished:
            if (loading := self._loads.get(name)) and loading.call:
                loading.call.cancel()
        due = [name for name, (step, _) in self._failed.items() if step <= self._steps]
        report = Report(loaded=set(due), failed={name: self._failed.pop(name)[1] for name in due})
        for ended in self._transfers.ended():
            if ended.result.failure:
                self.stats.record_failure(ended.kind)
            elif not ended.result.abandoned:
                self.stats.record(ended.kind, ended.result.nbytes, ended.seconds)
            if ended.kind in ("handoff_load", "store_load"):
                self._end_load(ended, report)
            else:
                self._end_hold(ended, report)
        return report

    def _load(self, name: str, load: Fetch | Prefix) -> blocking.Call[None] | None:
        with self._transfers.starting(name, "handoff_load" if isinstance(load, Fetch) else "store_load"):
            if isinstance(load, Fetch):
                return self._transfers.fetch(name, load.tickets, self._select(load.spans), self._reader)
            return self._transfers.get(name, load, *(each.cache for _, each in self._caches))
        return None

    def _hold(self, name: str, hold: Hold) -> None:
        if offer := hold.offer:
            self._holds[name] += 1
            with self._transfers.starting(name, "handoff_send"):
                spans = offer.spans
                nbytes = sum(
                    len(spans[number].blocks) * each.cache.block_nbytes for number, each in self._caches
                )
                self._transfers.offer(name, offer.key, self._select(spans), nbytes, self._options.ttl)
        if save := hold.save:
            self._holds[name] += 1
            with self._transfers.starting(name, "store_save"):
                # A slow store must not keep the cache from new requests.
                if sum(self._saving.values()) >= self._caches[0][1].cache.num_blocks / 4:
                    raise CapacityError("a quarter of the cache is being saved already")
                self._saving[name] = len(save.blocks)
                self._transfers.put(
                    name, save, self._options.replicas, *(each.cache for _, each in self._caches)
                )

    def _select(self, spans: list[Span]) -> list[Selection]:
        return [cache.select(spans[number]) for number, cache in self._caches]

    def _end_load(self, ended: Ended, report: Report) -> None:
        name, load = ended.request, self._loads.pop(ended.request).load
        if refusal := _refusal(name, load, ended.result):
            report.causes[name] = refusal
            self._failed[name] = self._steps + self._steps_to_hear_a_cause, load.blocks
        else:
            report.loaded.add(name)

    def _end_hold(self, ended: Ended, report: Report) -> None:
        name, failure = ended.request, ended.result.failure
        if ended.kind == "store_save":
            self._saving.pop(name, None)
            if failure or ended.result.abandoned:
                report.short_saves[name] = ended.result.saved_blocks
            if failure and not (self._store and self._store.outage):  # The scheduler logs that, once.
                self._save_failures.log("The KV of request %r could not be stored: %s", name, failure)
        elif failure == "expired":
            unseen = parse_address(self._engine.address).loopback and not self._engine.peers
            log.warning("Nobody fetched the KV of request %r in time%s", name, _LOOPBACK_ADVICE * unseen)
        elif isinstance(failure, KVFlowError):
            log.warning("The KV of request %r could not be shared: %s", name, failure)
        self._holds[name] -= 1
        if not self._holds[name]:
            del self._holds[name]
            report.released.add(name)


def _refusal(name: str, load: Fetch | Prefix, result: Result) -> Refusal | None:
    if result.abandoned:
        return needs_new_prefill("its load was cancelled")
    if not (error := result.failure):
        return None
    unseen = isinstance(load, Fetch) and isinstance(error, PeerLostError) and _on_loopback(load.tickets)
    cause = f"{error}{_LOOPBACK_ADVICE * unseen}"
    log.warning("The KV of request %r could not be loaded: %s", name, cause)
    if isinstance(load, Fetch) and isinstance(error, _PERMANENT):
        return incompatible(cause)
    return needs_new_prefill(f"its KV could not be loaded: {cause}")


def _on_loopback(tickets: list[str]) -> bool:
    return any(address and address.loopback for _, address, _ in map(parse_ticket, tickets))
