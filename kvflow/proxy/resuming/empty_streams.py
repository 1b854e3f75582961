"""Streams that are preempted before their first token.

vLLM 0.27 drops the event that says so, as it does any empty one at that point. The stream then ends
cleanly, with no text and no finish reason.
"""

import re

from ..answers import Answer
from .events import PREEMPTED

# An event's id and model. The search stops there, since all of the prompt's token ids may follow.
_HEAD = rb"data:.{0,1000}?"
_ROLE_EVENT = _HEAD + rb'"delta": ?\{"role": ?"\w+", ?"content": ?""\}.*?"finish_reason": ?null.*\n'
_EMPTY_USAGE_EVENT = _HEAD + rb'"choices": ?\[\].*"completion_tokens": ?0\b'
_OPENING = re.compile(rb"(?:\s|:.*\n|%b)*" % _ROLE_EVENT)  # A line that begins with ":" is a keep-alive.
_ENDING = re.compile(rb"data: ?\[DONE\]|%b" % _EMPTY_USAGE_EVENT)


def with_dropped_preemption(answer: Answer) -> Answer:
    """The same answer, but a stream that ends with no token ends with a preemption event instead."""
    if not (rest := answer.rest):
        return answer
    begun = False

    def marked(chunk: bytes) -> bytes:
        nonlocal begun
        opening = _OPENING.match(chunk)
        assert opening
        begun = opening.end() < len(chunk)
        return opening[0] + PREEMPTED if _ENDING.match(chunk, opening.end()) else chunk

    async def read() -> bytes:
        return await rest() if begun else marked(await rest())

    body = marked(answer.body)
    return answer._replace(body=body, rest=rest if begun else read)
