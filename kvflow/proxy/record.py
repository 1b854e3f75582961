"""What is recorded of one request: its metrics, its line in the access log, and its span."""

import time
from typing import TYPE_CHECKING, Any

from .fleet.workers import Worker
from .http.downstream import Downstream
from .observers import Observers

if TYPE_CHECKING:
    from opentelemetry.trace import Span

CLIENT_LEFT = 499


class Record:
    __slots__ = (
        *("_began", "_dispatched", "_entry", "_has_token", "_observers"),
        *("cause", "model", "route", "span", "status"),
    )

    def __init__(self, route: str, observers: Observers) -> None:
        self.route = route
        self.status = CLIENT_LEFT
        self.cause: str | None = None
        self.model: str | None = None
        self.span: Span | None = None
        self._observers, self._began = observers, time.monotonic()
        self._entry: dict[str, Any] | None = None
        self._dispatched = self._has_token = False

    def follow(self, client: Downstream, request_id: str) -> None:
        """Give it a span and a line in the access log, where those are on."""
        if self._observers.spans:
            self.span = self._observers.spans.of_request(client, self.route, request_id)
        if self._observers.access_log:
            later = "model status error prefill decode queue_s prefill_s first_token_s total_s"
            self._entry = {"id": request_id, "route": self.route} | dict.fromkeys(later.split())

    def calling(self, worker: Worker, now: float) -> None:
        if not self._dispatched:
            self._dispatched = True
            self._time("queue", worker, now - self._began)
        if self._entry:
            names = self._entry[worker.role] or []
            self._entry[worker.role] = names if worker.name in names else [*names, worker.name]

    def prefilled(self, worker: Worker, seconds: float) -> None:
        self._time("prefill", worker, seconds)

    def has_token(self, worker: Worker) -> None:
        if not self._has_token:
            self._has_token = True
            self._time("first_token", worker, seconds := time.monotonic() - self._began)
            self._observers.metric_set.observe("proxy_first_byte_seconds", seconds)

    def count(self, sent_nbytes: int) -> None:
        metric_set = self._observers.metric_set
        metric_set.count("proxy_requests", self.route, str(self.status))
        metric_set.count("proxy_bytes", "out", by=sent_nbytes)
        metric_set.observe("proxy_request_seconds", time.monotonic() - self._began)
        if self.cause:
            metric_set.count("proxy_failures", self.cause)

    def end(self) -> None:
        spans, access_log = self._observers.spans, self._observers.access_log
        if spans and self.span:
            spans.end(self.span, self.status, self.cause if self.status >= 500 else None)
        if access_log and self._entry:
            ending = {"model": self.model and self.model[:200], "status": self.status, "error": self.cause}
            access_log.write(self._entry | ending | {"total_s": round(time.monotonic() - self._began, 6)})

    def _time(self, what: str, worker: Worker, seconds: float) -> None:
        worker.metric_set.observe(f"proxy_{what}_seconds", seconds)
        if self._entry:
            self._entry[f"{what}_s"] = round(seconds, 6)
