"""Where a request's story is told: in the metrics, the log, the access log and spans."""

import contextlib
import datetime
import logging
import logging.handlers
import sys
from typing import TYPE_CHECKING

from .._util.log import Throttle
from ..errors import InvalidArgumentError
from ..metrics import MetricSet
from .encoding import encode

if TYPE_CHECKING:
    from .spans import Spans


class Observers:
    def __init__(self, metric_set: MetricSet) -> None:
        self.metric_set = metric_set
        self.failures = Throttle(logging.WARNING)
        self.retries = Throttle(logging.WARNING)
        self.access_log: AccessLog | None = None
        self.spans: Spans | None = None

    def start(self, access_log: str | None, stack: contextlib.AsyncExitStack) -> None:
        if access_log:
            self.access_log = stack.enter_context(contextlib.closing(AccessLog(access_log)))
        if _traces():
            from .spans import Spans

            self.spans = Spans()


def _traces() -> bool:
    """Whether the program has set OpenTelemetry up. If not, spans would cost time and go nowhere."""
    trace = sys.modules.get("opentelemetry.trace")
    idle = trace and (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return bool(trace and idle and not isinstance(trace.get_tracer_provider(), idle))


class AccessLog:
    """A line of JSON for each request. Processes append whole lines, and follow a file that is rotated."""

    def __init__(self, path: str) -> None:
        self._handler: logging.Handler
        try:
            to_file = path != "-"
            self._handler = (
                logging.handlers.WatchedFileHandler(path, encoding="utf-8")
                if to_file
                else logging.StreamHandler(sys.stdout)
            )
        except OSError as error:
            raise InvalidArgumentError(f"cannot write the access log {path!r}: {error.strerror}") from error

    def write(self, entry: dict[str, object]) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        record = logging.makeLogRecord({"msg": encode({"time": now} | entry).decode()})
        try:
            self._handler.handle(record)
        except OSError:  # It could not be opened again after a rotation.
            self._handler.handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Each write that failed has been reported.
            self._handler.close()
