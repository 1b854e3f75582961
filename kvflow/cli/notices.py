"""Keeps kvflow's warnings for a report. A transport that falls back gives its cause only there."""

import logging
import re

from kvflow._util.log import log


class Notices(logging.Handler):
    """It collects for the rest of the process's life."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # The names of a trial's own engines tell its reader nothing.
        self._messages.append(re.sub(r"^(on the link .*?': |in engine '.*?', )", "", message))

    def take(self) -> list[str]:
        taken, self._messages = self._messages, []
        return taken
