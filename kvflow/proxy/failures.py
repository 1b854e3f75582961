"""Why a request gets no answer. Its protocol says how the client is told."""

import re
from typing import Any

# Headers are lines, as on the wire.
JSON = b"Content-Type: application/json\r\n"
RETRY_SOON = b"Retry-After: 1\r\n"

# How kvflow's vLLM connector gives back a request that decode will not prefill.
_GIVEN_BACK = re.compile(rb'"message": ?"(kvflow needs a new prefill(?:[^"\\]|\\.)*)"')


class Failure(Exception):
    """An HTTP error. `culprit` is the worker that it came from or is about, if there is one."""

    cause = "worker_error"  # One of a few words, for the metrics.
    blamed = False  # It has been counted against its culprit.

    def __init__(self, message: str, status: int, headers: bytes, culprit: object) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.culprit = culprit

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no traceback."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class WorkerError(Failure):
    """A worker's own error, with its status and body. If it came in a stream, `events` has it as it came."""

    def __init__(self, worker: object, status: int, headers: bytes, body: bytes, events: bytes = b"") -> None:
        message = f"{worker} answered {status}{' in a stream' if events else ''}"
        if found := _GIVEN_BACK.search(body):
            message, status = f"{worker} said: {found[1].decode(errors='replace')}", 503
        super().__init__(message, status, headers, worker)
        self.body = body
        self.events = events
        self.opening = b""  # The events before it, if they were held back.
        self.given_back = bool(found)


class ProxyError(Failure):
    """An error of the proxy's."""

    def __init__(
        self, status: int, code: str, message: str, *, culprit: object = None, headers: bytes = b""
    ) -> None:
        super().__init__(message, status, JSON + headers, culprit)
        self.cause = code


def bad_request(message: str) -> ProxyError:
    return ProxyError(400, "invalid_request", message)


def too_large(what: str, max_nbytes: int) -> ProxyError:
    return ProxyError(413, "body_too_large", f"{what} is over the proxy's limit of {max_nbytes:,} bytes")


def too_many(message: str) -> ProxyError:
    return ProxyError(429, "too_many_requests", message, headers=RETRY_SOON)


def shutting_down() -> ProxyError:
    return ProxyError(503, "shutting_down", "the proxy is shutting down")


def no_worker(message: str) -> ProxyError:
    return ProxyError(503, "no_healthy_worker", message, headers=RETRY_SOON)


def out_of_resources(to_do: str, error: OSError) -> ProxyError:
    return ProxyError(
        503, "out_of_resources", f"the proxy cannot {to_do}: {error.strerror}", headers=RETRY_SOON
    )


def internal_error() -> ProxyError:
    return ProxyError(500, "internal_error", "the proxy failed; its log has the cause")


def bad_answer(worker: object, what: str) -> ProxyError:
    return ProxyError(502, "bad_worker_answer", f"{worker} answered with {what}", culprit=worker)


def turned_away(worker: object) -> ProxyError:
    message = f"{worker} aborted the request before its first token, as vLLM does while it stops"
    return ProxyError(502, "worker_lost", message, culprit=worker)


def cut_short(worker: object) -> ProxyError:
    return ProxyError(502, "worker_lost", f"{worker} stopped before the end of its answer", culprit=worker)
