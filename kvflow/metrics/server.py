"""A port for Prometheus to scrape, for processes that have no CollectorRegistry of their own.

prometheus_client's handler answers the requests. Its `start_http_server` is not used, since that keeps a
thread and a descriptor for every idle connection, with no limit and no timeout.
"""

import contextlib
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector

from .._util.log import log
from .._util.threads import start_thread
from ..control.address import Address, reachable_address
from ..errors import InvalidArgumentError
from .collector import Metrics

_IDLE_TIMEOUT = 10
_MAX_CONNECTIONS = 16

# Says why the server is not ready, or gives None. It is called on another thread than the server's.
Readiness = Callable[[], str | None]


class _Handler(MetricsHandler):
    timeout = _IDLE_TIMEOUT
    server: "_Server"

    def do_GET(self) -> None:
        if not (self.path == "/health" and self.server.why_not_ready):
            return super().do_GET()
        cause = self.server.why_not_ready()
        self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if cause else HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{cause or 'ready'}\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(
        self, address: Address, registry: CollectorRegistry, why_not_ready: Readiness | None
    ) -> None:
        self.why_not_ready = why_not_ready
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # IPv4 first, as for an engine's listener.
        self.address_family, *_, where = min(found, key=lambda each: each[0] != socket.AF_INET)
        super().__init__((str(where[0]), address.port), _Handler.factory(registry))
        self._connections: list[socket.socket] = []
        self._closed_one = threading.Condition()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Each connection takes a thread and a descriptor, so at the limit the oldest is closed."""
        with self._closed_one:
            if len(self._connections) == _MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._connections[0].shutdown(socket.SHUT_RDWR)
                self._closed_one.wait()
            self._connections.append(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._closed_one:
            request.close()
            self._connections.remove(request)
            self._closed_one.notify()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape failed: %r", sys.exception())


@contextlib.contextmanager
def serving(metrics: Metrics, address: Address, why_not_ready: Readiness | None = None) -> Iterator[str]:
    """Give the URL. A thread answers, so scrapes work while the event loop is blocked.

    With `why_not_ready`, `/health` is a readiness probe.
    """
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    try:
        server = _Server(address, registry, why_not_ready)
    except OSError as error:
        raise InvalidArgumentError(f"cannot serve metrics on {address}: {error.strerror}") from error
    with server:
        start_thread("kvflow-metrics", server.serve_forever)
        try:
            yield f"http://{reachable_address(server.socket)}/metrics"
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)  # Or the thread would end only at its next poll.
            server.shutdown()
