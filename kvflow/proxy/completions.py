"""A completion's way through the proxy: admission, dispatch, and the answer's relay."""

import contextlib
import functools
import logging
import socket
import time

from aiohttp import web

from .._util.log import Throttle
from . import fanout
from .answers import DONE, Answer
from .attempt import Attempt
from .bodies import Budget, Charge, read_body
from .failures import Failure
from .flows import Flow
from .request import nbytes_in, parse_request
from .resuming import ResumableAnswer

_CLIENT_LEFT = 499
_MAX_PAUSE_IN_READING = 60.0


class Completions:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._context = flow, flow.context
        self._budget = Budget(flow.context.settings.max_body_nbytes)
        self._warnings = Throttle(logging.WARNING)

    async def handle(self, route: str, request: web.Request) -> web.StreamResponse:
        context, began, status, admitted = self._context, time.monotonic(), _CLIENT_LEFT, 0
        attempts: list[Attempt] = []
        charge = Charge(self._budget)
        try:
            authorization = context.auth.authorize_client(request)
            context.admission.enter()
            admitted = 1
            limit = context.settings.max_body_nbytes
            completion = parse_request(request, route, await self._body(request, charge), authorization)
            choices, n = fanout.split(completion, limit)
            context.admission.add_choices(len(choices) - 1)
            admitted, attempts = len(choices), [Attempt(choice) for choice in choices]
            if admitted == 1:
                answer = await ResumableAnswer(self._flow, attempts[0]).begin()
            else:
                charge.grow_to(sum(nbytes_in(choice.fields) for choice in choices))
                answer = await fanout.join(attempts, n, self._flow)
            context.metric_set.observe("proxy_first_byte_seconds", time.monotonic() - began)
            response, status = await self._relay(request, answer)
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
            context.admission.leave(admitted)
            charge.close()
            context.metric_set.count("proxy_requests", route, str(status))
            context.metric_set.count("proxy_bytes", "out", by=request.writer.output_size)
            context.metric_set.observe("proxy_request_seconds", time.monotonic() - began)

    async def _body(self, request: web.Request, charge: Charge) -> bytes:
        body = await read_body(request, self._context.settings.max_body_nbytes, charge)
        self._context.metric_set.count("proxy_bytes", "in", by=len(body))
        return body

    def _failed(self, what: str, failure: Failure) -> int:
        """Count and log the failure, and give its status."""
        self._context.metric_set.count("proxy_failures", failure.cause)
        if failure.culprit and failure.status >= 500:
            self._warnings.log("%s: %s", what, failure)
        return failure.status

    async def _relay(self, request: web.Request, answer: Answer) -> tuple[web.StreamResponse, int]:
        """Give the response, and the status that says how it ended. A slow client holds up its worker."""
        make = web.StreamResponse if answer.rest else functools.partial(web.Response, body=answer.body)
        response, status = make(status=answer.status, headers=answer.headers), answer.status
        _limit_pause_in_reading(request)
        try:
            await response.prepare(request)
            chunk = answer.body
            try:
                while answer.rest and chunk:
                    await response.write(chunk)
                    chunk = await answer.rest()
            except Failure as failure:
                status = self._failed("a stream broke off", failure)
                await response.write(b"data: %b\n\n%b" % (failure.body, DONE))
            await response.write_eof()  # Here, so that the request is in flight until its client has it all.
        except ConnectionError:
            status = _CLIENT_LEFT
        return response, status


def _limit_pause_in_reading(request: web.Request) -> None:
    """The kernel then drops a client that has stopped reading or vanished, which frees its place."""
    if sock := request.get_extra_info("socket"):
        with contextlib.suppress(OSError):  # It is not TCP, or has just closed.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(_MAX_PAUSE_IN_READING * 1e3))
