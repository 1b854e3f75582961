"""Asking a worker how it is, and what it serves."""

import asyncio
import contextlib
import errno
from typing import NamedTuple

import msgspec

from ..._util.log import log
from ..encoding import decode
from ..engines import ServingEngine
from ..failures import Failure, WorkerError
from ..settings import Settings
from .workers import Description, Worker

_NO_SUCH_ROUTE = (404, 405)
_NO_KEY = (401, 403)


class _Card(msgspec.Struct):
    id: str
    root: str | None = None


class _Listing(msgspec.Struct):
    data: list[_Card]


class _Weights(msgspec.Struct):
    model_path: str | None = None
    weight_version: str | None = None


class Verdict(NamedTuple):
    description: Description
    problem: Failure | None = None
    busy: bool = False

    @property
    def refused(self) -> bool:
        """No server is there. The next one may have other weights, so it is checked before it is used."""
        return isinstance(self.problem and self.problem.__cause__, ConnectionRefusedError)

    @property
    def silent(self) -> bool:
        """A timeout, or no route. A refused connection is not: a stopping server finishes its requests."""
        cause = self.problem and self.problem.__cause__
        no_route = isinstance(cause, OSError) and cause.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
        return no_route or isinstance(cause, TimeoutError)


class Checker:
    def __init__(self, worker: Worker, engine: ServingEngine, settings: Settings) -> None:
        self._worker, self._engine, self._settings = worker, engine, settings
        self._settled: set[str] = set()  # Routes that need not be asked again, unless it restarts.
        self._warned = False

    async def check(self) -> Verdict:
        worker = self._worker
        said = worker.state.description
        health, listing = await asyncio.gather(self._get(self._engine.health), self._get("/v1/models"))
        listed = isinstance(listing, bytes) or listing.status in _NO_KEY
        if isinstance(health, WorkerError) and health.status in _NO_SUCH_ROUTE:
            health = b"" if listed else listing
        elif isinstance(listing, Failure) and listing.status >= 500 and not worker.state.described:
            health = listing  # Or it would get every model's requests.
        # A health check may wait behind a long prefill. The list of models never does.
        busy = listed and isinstance(health, Failure) and health.cause == "worker_timeout"
        if isinstance(health, Failure) and not busy:
            self._settled.clear()
            return Verdict(said, health)
        return Verdict(await self._describe(said, listing), busy=busy)

    async def _describe(self, said: Description, listing: bytes | Failure) -> Description:
        """What it does not say this time stays as it was."""
        engine = self._engine
        weights, size = await asyncio.gather(self._get(engine.weights), self._get(engine.size))
        if isinstance(listing, bytes):
            with contextlib.suppress(ValueError):
                cards = decode(listing, _Listing).data
                said = said._replace(models=frozenset(card.id for card in cards))
                if cards and engine.root_is_path:
                    said = said._replace(path=(cards[0].root or "").rstrip("/"))
        elif listing.status in _NO_KEY and not self._warned:
            self._warned = True
            log.warning(
                "%s gets requests for any model, since it lists none without --worker-api-key", self._worker
            )
        if isinstance(weights, bytes):
            with contextlib.suppress(ValueError):
                found = decode(weights, _Weights)
                path = (found.model_path or said.path).rstrip("/")
                said = said._replace(path=path, version=found.weight_version or "")
        if isinstance(size, bytes):
            self._settled.add(engine.size)
            with contextlib.suppress(ValueError):
                said = said._replace(size=engine.read_size(size))
        return said

    async def _get(self, route: str) -> bytes | Failure:
        if route in self._settled:
            return WorkerError(self._worker, 404, b"", b"")
        try:
            authorization, timeout = self._settings.worker_authorization, self._settings.health_timeout
            return (await self._worker.ask("GET", route, authorization, timeout=timeout)).body
        except Failure as failure:
            if failure.status in _NO_SUCH_ROUTE:
                self._settled.add(route)
            return failure
