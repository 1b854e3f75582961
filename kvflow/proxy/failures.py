"""Why a request gets no answer, in the form that its client is told."""

from collections.abc import Sequence
from typing import Self

from aiohttp import web

from .encoding import encode

Headers = Sequence[tuple[str, str]]

JSON: Headers = (("Content-Type", "application/json"),)
RETRY_SOON: Headers = (("Retry-After", "1"),)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(Exception):
    """An HTTP error. `culprit` is the worker that it came from or is about, if there is one."""

    cause = "worker_error"  # One of a few words, for the metrics.

    def __init__(self, message: str, status: int, headers: Headers, body: bytes, culprit: object) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.body = body
        self.culprit = culprit

    def __copy__(self) -> Self:
        """The same failure, with no traceback."""
        twin = type(self).__new__(type(self), *self.args)
        vars(twin).update(vars(self))
        return twin

    def response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class WorkerError(Failure):
    """A worker's own error, with its status and body."""


class ProxyError(Failure):
    """An error of the proxy's, in OpenAI's format."""

    def __init__(
        self, status: int, code: str, message: str, *, culprit: object = None, headers: Headers = ()
    ) -> None:
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        error = {"message": message.encode(errors="replace").decode(), "type": kind, "param": None}
        body = encode({"error": error | {"code": code}})
        super().__init__(message, status, [*JSON, *headers], body, culprit)
        self.cause = code


def bad_request(message: str) -> ProxyError:
    return ProxyError(400, "invalid_request", message)


def too_large(what: str, max_nbytes: int) -> ProxyError:
    return ProxyError(413, "body_too_large", f"{what} is over the proxy's limit of {max_nbytes:,} bytes")


def too_many(message: str) -> ProxyError:
    return ProxyError(429, "too_many_requests", message, headers=RETRY_SOON)


def shutting_down() -> ProxyError:
    return ProxyError(503, "shutting_down", "the proxy is shutting down")


def bad_answer(worker: object, what: str) -> ProxyError:
    return ProxyError(502, "bad_worker_answer", f"{worker} answered with {what}", culprit=worker)


def cut_short(worker: object) -> ProxyError:
    return ProxyError(502, "worker_lost", f"{worker} stopped before the end of its answer", culprit=worker)
