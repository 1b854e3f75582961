"""A worker's half: moves the bytes, and reports each order once, when its blocks are left alone."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ... import blocking
from ..._log import log
from ...errors import KVFlowError
from ...memory.selection import Selection
from ...metrics import Metrics
from ...metrics.server import serving
from .caches import GroupCache, Model
from .groups import Group, Span
from .options import STORE_NAMESPACE, Options
from .orders import Fetch, Hold, Introduction, Orders, Prefix, Report


class Seat(NamedTuple):
    """A worker's place among the `size` that serve one scheduler, in one of a server's replicas."""

    rank: int
    size: int
    replica: int = 0


class _Loading(NamedTuple):
    call: blocking.Call[Any] | None  # None if it was refused.
    blocks: list[int]


class _Holding(NamedTuple):
    offer: blocking.Offer | None
    save: blocking.Call[Any] | None
    saved_blocks: int

    @property
    def ended(self) -> bool:
        return (not self.offer or self.offer.outcome is not None) and (not self.save or self.save.done())


class Worker:
    def __init__(self, options: Options, groups: list[Group], seat: Seat) -> None:
        self._ttl, self._groups, self._reader = options.ttl, groups, (seat.rank, seat.size)
        self._caches: dict[int, GroupCache] = {}  # A pipeline stage may have no layer of some group.
        self._loads: dict[str, _Loading] = {}
        self._holds: dict[str, _Holding] = {}
        with contextlib.ExitStack() as stack:
            number = seat.replica * seat.size + seat.rank
            self._engine = stack.enter_context(options.engine(number))
            if options.metrics_port is not None:
                url = stack.enter_context(serving(Metrics(self._engine), options.metrics_address(number)))
                log.info("Metrics at %s", url)
            self._store = blocking.Store(
                self._engine, namespace=STORE_NAMESPACE, capacity=options.store_capacity
            )
            if options.store:
                stack.enter_context(self._store)
            self.close = stack.pop_all().close

    def register(self, kv_caches: Mapping[str, Any], model: Model) -> None:
        for number, group in enumerate(self._groups):
            if group.layers:
                cache = GroupCache(self._engine, f"group {number}", group, kv_caches, model)
                self._caches[number] = cache
                log.info("Serving %s at %s", cache.cache.layout, self._engine.address)

    def introduction(self) -> Introduction:
        return Introduction(self._engine.endpoint, [each.cache.layout for each in self._caches.values()])

    def start(self, orders: Orders) -> None:
        """Call this on the model's thread: work on a device is ordered after that thread's stream."""
        for name, hold in orders.holds.items():
            self._holds[name] = self._hold(name, hold)
        for name, load in orders.loads.items():
            self._loads[name] = _Loading(self._load(name, load), load.blocks)

    def poll(self, finished: Iterable[str]) -> Report:
        """Say what has ended since the last call. Loads for `finished` requests are cut short."""
        for name in finished:
            if (loading := self._loads.get(name)) and loading.call:
                loading.call.cancel()
        report = Report()
        for name, (call, blocks) in list(self._loads.items()):
            if call is None or call.done():
                del self._loads[name]
                report.loaded.add(name)
                if call is None or not _arrived(name, call):
                    report.failed[name] = blocks
        for name, holding in list(self._holds.items()):
            if holding.ended:
                del self._holds[name]
                report.released.add(name)
                _log_end(name, holding)
        return report

    def _load(self, name: str, load: Fetch | Prefix) -> blocking.Call[Any] | None:
        engine, store = self._engine, self._store
        try:
            if isinstance(load, Fetch):
                return engine.submit(
                    engine.fetch, load.tickets, self._select(load.spans), reader=self._reader
                )
            return store.submit(store.get_blocks, load.keys, self._caches[0].cache, load.blocks)
        except KVFlowError as error:
            log.warning("The KV of request %r could not be loaded: %s", name, error)
            return None

    def _hold(self, name: str, hold: Hold) -> _Holding:
        engine, store, offer, save = self._engine, self._store, None, None
        try:
            if hold.offer:
                offer = engine.offer(self._select(hold.offer.spans), ttl=self._ttl, key=hold.offer.key)
            if hold.save and self._may_save():
                save = store.submit(store.put_blocks, hold.save.keys, self._caches[0].cache, hold.save.blocks)
        except KVFlowError as error:
            log.warning("The KV of request %r could not be shared: %s", name, error)
        return _Holding(offer, save, len(hold.save.blocks) if hold.save and save else 0)

    def _may_save(self) -> bool:
        """A slow store must not keep the cache from new requests."""
        saving = sum(each.saved_blocks for each in self._holds.values() if each.save and not each.save.done())
        return saving < self._caches[0].cache.num_blocks / 4

    def _select(self, spans: list[Span]) -> list[Selection]:
        return [cache.select(spans[number]) for number, cache in self._caches.items()]


def _arrived(name: str, call: blocking.Call[Any]) -> bool:
    try:
        result = call.result()
    except asyncio.CancelledError:
        return False
    except KVFlowError as error:
        log.warning("The KV of request %r could not be loaded: %s", name, error)
        return False
    if isinstance(result, list) and not all(result):
        log.warning("The KV of request %r could not be loaded: it has left the store", name)
        return False
    return True


def _log_end(name: str, holding: _Holding) -> None:
    if holding.offer and holding.offer.outcome == "expired":
        log.warning("Nobody fetched the KV of request %r in time", name)
    if holding.save:
        try:
            holding.save.result()
        except KVFlowError as error:
            log.warning("The KV of request %r could not be stored: %s", name, error)
