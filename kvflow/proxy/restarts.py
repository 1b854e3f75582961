"""The error with which kvflow's vLLM connector gives back a request that decode will not prefill."""

import re

from .failures import JSON, WorkerError

# It cannot match the model's text, in which JSON escapes every quote.
_ERROR = re.compile(rb'\{"error": ?\{"message": ?"(kvflow needs a new prefill(?:[^"\\]|\\.)*)".*')


def find_restart(data: bytes) -> re.Match[bytes] | None:
    """The error's JSON, in a whole answer or among a stream's events."""
    return _ERROR.search(data) if b'"kvflow needs' in data else None


def restart_error(found: re.Match[bytes], worker: object) -> WorkerError:
    message = f"{worker} said: {found[1].decode(errors='replace')}"
    return WorkerError(message, 503, JSON, found[0], worker)
