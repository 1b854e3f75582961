"""A completion's way through the proxy: admission, dispatch, and the answer's relay."""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from .._util.log import Throttle
from ..metrics import MetricSet
from . import fanout
from .answers import DONE, Answer
from .attempt import Attempt
from .auth import Authorizer
from .bodies import Budget, Charge, read_body
from .failures import Failure, bad_request, shutting_down, too_many
from .request import nbytes_in, parse_request
from .resuming import Resumer
from .settings import Settings

_Failed = Callable[[str, Failure], int]

_CLIENT_LEFT = 499
_MAX_PAUSE_IN_READING = 60.0


class Admission:
    """Counts hand-offs in flight, and turns away those beyond the bound or during a drain."""

    def __init__(self, limit: int) -> None:
        self.in_flight = 0
        self.draining = False
        self._limit = limit
        self._drained = asyncio.Event()

    def enter(self) -> None:
        if self.draining:
            raise shutting_down()
        self._take(1)

    def add_choices(self, count: int) -> None:
        """Count `count` more choices for a request that has entered."""
        if count >= self._limit:
            raise bad_request(f"a request may ask for {self._limit:,} choices, not {count + 1:,}")
        self._take(count)

    def _take(self, count: int) -> None:
        if self.in_flight + count > self._limit:
            raise too_many(f"the proxy takes {self._limit:,} requests at once, and counts each choice as one")
        self.in_flight += count

    def leave(self, count: int) -> None:
        self.in_flight -= count
        if self.draining and not self.in_flight:
            self._drained.set()

    async def drain(self, timeout: float) -> None:
        self.draining = True
        if self.in_flight:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), timeout)


class Completions:
    def __init__(
        self, resumer: Resumer, admission: Admission, auth: Authorizer, settings: Settings, metrics: MetricSet
    ) -> None:
        self._resumer = resumer
        self._admission = admission
        self._auth = auth
        self._settings = settings
        self._metric_set = metrics
        self._budget = Budget(settings.max_body_nbytes)
        self._warnings = Throttle(logging.WARNING)

    async def handle(self, route: str, request: web.Request) -> web.StreamResponse:
        began, status, admitted = time.monotonic(), _CLIENT_LEFT, 0
        attempts: list[Attempt] = []
        charge = Charge(self._budget)
        try:
            authorization = self._auth.authorize_client(request)
            self._admission.enter()
            admitted = 1
            limit = self._settings.max_body_nbytes
            completion = parse_request(request, route, await self._body(request, charge), authorization)
            choices, n = fanout.split(completion, limit)
            self._admission.add_choices(len(choices) - 1)
            admitted, attempts = len(choices), [Attempt(choice) for choice in choices]
            if admitted == 1:
                answer = await self._resumer.begin(attempts[0])
            else:
                charge.grow_to(sum(nbytes_in(choice.fields) for choice in choices))
                answer = await fanout.join(attempts, n, self._resumer)
            self._metric_set.observe("proxy_first_byte_seconds", time.monotonic() - began)
            response, status = await _relay(request, answer, self._failed)
            return response
        except Failure as failure:
            status = self._failed("a request failed", failure)
            return failure.response()
        except Exception:
            status = 500  # What aiohttp answers.
            raise
        finally:
            for attempt in attempts:
                attempt.end()
            self._admission.leave(admitted)
            charge.close()
            self._metric_set.count("proxy_requests", route, str(status))
            self._metric_set.count("proxy_bytes", "out", by=request.writer.output_size)
            self._metric_set.observe("proxy_request_seconds", time.monotonic() - began)

    async def _body(self, request: web.Request, charge: Charge) -> bytes:
        body = await read_body(request, self._settings.max_body_nbytes, charge)
        self._metric_set.count("proxy_bytes", "in", by=len(body))
        return body

    def _failed(self, what: str, failure: Failure) -> int:
        """Count and log the failure, and give its status."""
        self._metric_set.count("proxy_failures", failure.cause)
        if failure.culprit and failure.status >= 500:
            self._warnings.log("%s: %s", what, failure)
        return failure.status


async def _relay(request: web.Request, answer: Answer, failed: _Failed) -> tuple[web.StreamResponse, int]:
    """Give the response, and the status that says how it ended. A slow client holds up its worker."""
    make = web.StreamResponse if answer.rest else functools.partial(web.Response, body=answer.body)
    response = make(status=answer.status, headers=answer.headers)
    # The kernel then drops a client that has stopped reading or vanished, which frees its place in flight.
    if sock := request.get_extra_info("socket"):
        with contextlib.suppress(OSError):  # It is not TCP, or has just closed.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_MAX_PAUSE_IN_READING * 1e3))
    try:
        await response.prepare(request)
        status = answer.status
        if answer.rest:
            status = await _write_events(response, answer.body, answer.rest, failed)
        await response.write_eof()  # Here, so that the request is in flight until its client has it all.
    except ConnectionError:
        status = _CLIENT_LEFT
    return response, status


async def _write_events(
    response: web.StreamResponse, chunk: bytes, rest: Callable[[], Awaitable[bytes]], failed: _Failed
) -> int:
    while chunk:
        await response.write(chunk)
        try:
            chunk = await rest()
        except Failure as failure:
            status = failed("a stream broke off", failure)
            await response.write(b"data: %b\n\n%b" % (failure.body, DONE))
            return status
    return response.status
