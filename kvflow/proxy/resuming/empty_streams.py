"""Streams that are preempted before their first token.

vLLM 0.27 drops the event that says so, as it does any empty one at that point. The stream then ends
cleanly, with no text and no finish reason.
"""

import re

from ..protocols import Protocol

# The search for the choices stops early, since all of the prompt's token ids may follow.
_ENDING = re.compile(rb'data: ?\[DONE\]|data:.{0,1000}?"choices": ?\[\].*"completion_tokens": ?0\b')


def is_empty_stream(first_events: bytes, protocol: Protocol) -> bool:
    opening = protocol.opening.match(first_events)
    return bool(opening and _ENDING.match(first_events, opening.end()))
