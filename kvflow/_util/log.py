"""kvflow's loggers. Every record is redacted, bounded in length and safe to print."""

import logging
import math
import re
import time
import traceback

from .redaction import redacted

_MAX_LENGTH = 4000
_QUIET_SECONDS = 10
_BEARER = re.compile(r"\b(bearer) +\S+", re.IGNORECASE)

log = logging.getLogger("kvflow")


def safe_line(text: str) -> str:
    """One line of bounded length, with no ticket, no password and no control character."""
    text = _BEARER.sub(r"\1 ***", redacted(text))
    if len(text) > _MAX_LENGTH:
        text = text[:_MAX_LENGTH] + "..."
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def make_safe(record: logging.LogRecord) -> bool:
    """A filter. It leaves only text, so a handler that keeps records keeps no engine alive either."""
    record.msg, record.args = safe_line(record.getMessage()), ()
    if record.exc_info and record.exc_info[1]:
        lines = "".join(traceback.format_exception(record.exc_info[1])).splitlines()
        record.exc_text, record.exc_info = "\n".join(f"  | {safe_line(line)}" for line in lines), None
    return True


log.addFilter(make_safe)


def child_log(name: str) -> logging.Logger:
    child = log.getChild(name)
    child.addFilter(make_safe)  # A logger's filters do not see its children's records.
    return child


class Throttle:
    """For records that peers can cause at any rate. After one record, the next few seconds' go to DEBUG."""

    def __init__(self, level: int) -> None:
        self._level = level
        self._quiet_until = -math.inf
        self._lowered = 0

    def log(self, message: str, *args: object) -> None:
        if (now := time.monotonic()) < self._quiet_until:
            self._lowered += 1
            return log.debug(message, *args, stacklevel=2)
        more = f" (and {self._lowered:,} more since the last such record)" if self._lowered else ""
        self._quiet_until, self._lowered = now + _QUIET_SECONDS, 0
        log.log(self._level, message + more, *args, stacklevel=2)
