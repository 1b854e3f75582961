"""Runs a worker's transfers on its engine's thread, and queues their ends for the model's thread."""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from ... import blocking
from ..._util.tasks import together
from ...blocking.threaded import unwrap
from ...engine.lowlevel import LowLevel, Stream, ordered
from ...errors import KVFlowError
from ...memory.handles import Cache
from ...memory.selection import Selection
from ...store.writes import PutResult
from ..common.stats import Kind
from ..common.store import OptionalStore
from .metadata import Prefix, Save

_PUT_FAILURES: dict[PutResult, str] = {"full": "the store is full", "failed": "no node took it"}


class Result(NamedTuple):
    nbytes: int = 0
    failure: KVFlowError | str | None = None
    abandoned: bool = False  # It was cancelled or declined, so it neither succeeded nor failed.
    saved_blocks: int = 0  # The leading ones of a save that the store now has.


class Ended(NamedTuple):
    """Nothing touches its blocks any more."""

    request: str
    kind: Kind
    result: Result
    seconds: float


class Transfers:
    """Call these on the model's thread: work on a device is ordered after that thread's stream.

    None waits, and a step costs the same however many transfers are under way.
    """

    def __init__(self, engine: blocking.Engine, store: OptionalStore | None) -> None:
        self._engine, self._runner = unwrap(engine)
        self._store = unwrap(store)[0] if store else None
        self._open_devices = LowLevel(self._engine).devices  # For `ordered`.
        self._ended = deque[Ended | BaseException]()

    def ended(self) -> Iterator[Ended]:
        """Those since the last call."""
        while self._ended:
            if isinstance(each := self._ended.popleft(), BaseException):
                raise each
            yield each

    @contextlib.contextmanager
    def starting(self, request: str, kind: Kind) -> Iterator[None]:
        """An error in the block ends that transfer, as one on the engine's thread would."""
        try:
            yield
        except KVFlowError as error:
            self._ended.append(Ended(request, kind, Result(failure=error), 0))

    @ordered
    def fetch(
        self,
        request: str,
        tickets: list[str],
        into: list[Selection],
        reader: tuple[int, int],
        stream: Stream = None,
    ) -> blocking.Call[None]:
        async def work() -> Result:
            return Result((await self._engine.fetch(tickets, into, reader=reader, stream=stream)).nbytes)

        return self._start(request, "handoff_load", work)

    @ordered
    def offer(
        self, request: str, key: str, blocks: list[Selection], nbytes: int, ttl: float, stream: Stream = None
    ) -> None:
        async def work() -> Result:
            match outcome := await self._engine.offer(blocks, ttl=ttl, key=key, stream=stream):
                case "done":
                    return Result(nbytes)
                case "declined":
                    return Result(abandoned=True)
            return Result(failure=outcome)

        self._start(request, "handoff_send", work)

    @ordered
    def get(self, request: str, prefix: Prefix, *caches: Cache, stream: Stream = None) -> blocking.Call[None]:
        async def work() -> Result:
            assert self._store
            get = functools.partial(self._store.get_blocks, prefix.keys, blocks=prefix.blocks, stream=stream)
            if not all(map(all, await together(functools.partial(get, cache) for cache in caches))):
                return Result(failure="it has left the store")
            return Result(len(prefix.blocks) * sum(cache.block_nbytes for cache in caches))

        return self._start(request, "store_load", work)

    @ordered
    def put(self, request: str, save: Save, replicas: int, *caches: Cache, stream: Stream = None) -> None:
        async def work() -> Result:
            assert self._store
            put = functools.partial(
                self._store.put_blocks, save.keys(), blocks=save.blocks, replicas=replicas, stream=stream
            )
            results = await together(functools.partial(put, cache) for cache in caches)
            nbytes = sum(
                each.count("stored") * cache.block_nbytes for each, cache in zip(results, caches, strict=True)
            )
            failures = (
                (each.index(name), why)
                for each in results
                for name, why in _PUT_FAILURES.items()
                if name in each
            )
            saved, failure = min(failures, default=(len(save.blocks), None))
            return Result(nbytes, failure, saved_blocks=saved)

        self._start(request, "store_save", work)

    def _start(self, request: str, kind: Kind, work: Callable[[], Awaitable[Result]]) -> blocking.Call[None]:
        async def run() -> None:
            try:
                result = await work()
            except asyncio.CancelledError:
                result = Result(abandoned=True)
            except KVFlowError as error:
                result = Result(failure=error)
            except Exception as error:  # A bug must stop the server, and not leave a request waiting.
                return self._ended.append(error)
            self._ended.append(Ended(request, kind, result, time.perf_counter() - started))

        started = time.perf_counter()
        return self._runner.post(run())
