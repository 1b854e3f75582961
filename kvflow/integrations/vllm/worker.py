"""A worker's half: moves the bytes, and reports each load and hold once, when its blocks are left alone."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ... import blocking
from ..._util.log import log
from ...control.address import parse_address
from ...engine.lowlevel import parse_ticket
from ...errors import AccessDeniedError, InvalidArgumentError, KVFlowError, PeerLostError, ProtocolError
from ...memory.selection import Selection
from ..common.store import opened
from .caches import GroupCache, Model, split_by_heads
from .groups import KVCacheGroup, Span
from .metadata import Fetch, Hold, Prefix, Report, StepMetadata, WorkerInfo
from .options import STORE_NAMESPACE, Options
from .refusals import Refusal, incompatible, needs_new_prefill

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
    calls: list[blocking.Call[Any]]
    failure: Refusal | None = None  # Why it could not all be started.


class _Holding(NamedTuple):
    offer: blocking.Offer | None
    saves: list[blocking.Call[Any]]
    saved_blocks: int

    @property
    def ended(self) -> bool:
        return (not self.offer or self.offer.outcome is not None) and _done(self.saves)


class Worker:
    """vLLM may merge the reports of the `steps_in_flight` that it schedules before it reads any."""

    def __init__(
        self, options: Options, groups: list[KVCacheGroup], worker: WorkerRank, steps_in_flight: int = 1
    ) -> None:
        self._ttl, self._groups, self._reader = options.ttl, groups, (worker.rank, worker.size)
        self._caches: list[tuple[int, GroupCache]] = []  # Each with the number of its group.
        self._weights, self._can_prefill = "", True
        self._loads: dict[str, _Loading] = {}
        self._memory: tuple[Mapping[str, Any], Model] | None = None
        self._unregistered = False
        # A cause that is found between two steps belongs to the second.
        self._steps, self._steps_to_hear_a_cause = 0, steps_in_flight + 1
        self._failed: dict[str, tuple[int, list[int]]] = {}  # The step that reports each, and its blocks.
        self._holds: dict[str, _Holding] = {}
        stack, number = contextlib.ExitStack(), worker.replica * worker.size + worker.rank
        self._engine, self._store = stack.enter_context(opened(options, STORE_NAMESPACE, number, quiet=True))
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
            self._holds[name] = self._hold(name, hold)
        for name, load in metadata.loads.items():
            self._loads[name] = self._load(name, load)

    def poll(self, finished: Iterable[str]) -> Report:
        """Say what has ended since the last call. Loads for `finished` requests are cut short.

        A failure's cause comes some steps ahead of it, so that the scheduler acts on it before vLLM does.
        """
        for name in finished:
            for call in self._loads[name].calls if name in self._loads else ():
                call.cancel()
        due = [name for name, (step, _) in self._failed.items() if step <= self._steps]
        report = Report(loaded=set(due), failed={name: self._failed.pop(name)[1] for name in due})
        for name, (load, calls, failure) in list(self._loads.items()):
            if _done(calls):
                del self._loads[name]
                if failure := failure or _first_failure(name, load, calls):
                    report.causes[name] = failure
                    self._failed[name] = self._steps + self._steps_to_hear_a_cause, load.blocks
                else:
                    report.loaded.add(name)
        for name, holding in list(self._holds.items()):
            if holding.ended:
                del self._holds[name]
                report.released.add(name)
                self._log_end(name, holding)
        return report

    def _load(self, name: str, load: Fetch | Prefix) -> _Loading:
        engine, store = self._engine, self._store
        calls: list[blocking.Call[Any]] = []
        try:
            if isinstance(load, Fetch):
                into = self._select(load.spans)
                calls.append(engine.submit(engine.fetch, load.tickets, into, reader=self._reader))
            elif store:
                for _, each in self._caches:
                    calls.append(store.submit(store.get_blocks, load.keys, each.cache, load.blocks))
        except KVFlowError as error:
            return _Loading(load, calls, _failure(name, load, error))
        return _Loading(load, calls)

    def _hold(self, name: str, hold: Hold) -> _Holding:
        engine, store, offer = self._engine, self._store, None
        saves: list[blocking.Call[Any]] = []
        try:
            if hold.offer:
                offer = engine.offer(self._select(hold.offer.spans), ttl=self._ttl, key=hold.offer.key)
            if hold.save and store and self._may_save():
                for _, each in self._caches:
                    saves.append(store.submit(store.put_blocks, hold.save.keys, each.cache, hold.save.blocks))
        except KVFlowError as error:
            log.warning("The KV of request %r could not be shared: %s", name, error)
        return _Holding(offer, saves, len(hold.save.blocks) if hold.save else 0)

    def _may_save(self) -> bool:
        """A slow store must not keep the cache from new requests."""
        saving = sum(each.saved_blocks for each in self._holds.values() if not _done(each.saves))
        return saving < self._caches[0][1].cache.num_blocks / 4

    def _select(self, spans: list[Span]) -> list[Selection]:
        return [cache.select(spans[number]) for number, cache in self._caches]

    def _log_end(self, name: str, holding: _Holding) -> None:
        if holding.offer and holding.offer.outcome == "expired":
            unseen = parse_address(self._engine.address).loopback and not self._engine.peers
            log.warning("Nobody fetched the KV of request %r in time%s", name, _LOOPBACK_ADVICE * unseen)
        try:
            for save in holding.saves:
                save.result()
        except KVFlowError as error:
            log.warning("The KV of request %r could not be stored: %s", name, error)


def _done(calls: list[blocking.Call[Any]]) -> bool:
    return all(call.done() for call in calls)


def _first_failure(name: str, load: Fetch | Prefix, calls: list[blocking.Call[Any]]) -> Refusal | None:
    try:
        results = [call.result() for call in calls]
    except asyncio.CancelledError:
        return needs_new_prefill("its load was cancelled")
    except KVFlowError as error:
        return _failure(name, load, error)
    if any(isinstance(result, list) and not all(result) for result in results):
        return _failure(name, load, "it has left the store")
    return None


def _failure(name: str, load: Fetch | Prefix, error: KVFlowError | str) -> Refusal:
    unseen = isinstance(load, Fetch) and isinstance(error, PeerLostError) and _on_loopback(load.tickets)
    cause = f"{error}{_LOOPBACK_ADVICE * unseen}"
    log.warning("The KV of request %r could not be loaded: %s", name, cause)
    if isinstance(load, Fetch) and isinstance(error, _PERMANENT):
        return incompatible(cause)
    return needs_new_prefill(f"its KV could not be loaded: {cause}")


def _on_loopback(tickets: list[str]) -> bool:
    return any(address and address.loopback for _, address, _ in map(parse_ticket, tickets))
