"""Streams that are preempted before their first token.

vLLM 0.27 drops the event that says so, as it does any empty one at that point. The stream then ends
in good order, with no text and no finish reason.
"""

import re

from ..answers import Answer
from .events import BARE_CUT

# An event's id and model. The search stops there, since all of the prompt's token ids may follow.
_HEAD = rb"data:.{0,1000}?"
_ROLE_EVENT = _HEAD + rb'"delta": ?\{"role": ?"\w+", ?"content": ?""\}.*?"finish_reason": ?null.*\n'
_EMPTY_USAGE_EVENT = _HEAD + rb'"choices": ?\[\].*"completion_tokens": ?0\b'
_OPENING = re.compile(rb"(?:\s|:.*\n|%b)*" % _ROLE_EVENT)  # A line that begins with ":" is a keep-alive.
_ENDING = re.compile(rb"data: ?\[DONE\]|%b" % _EMPTY_USAGE_EVENT)


def with_early_cut(answer: Answer) -> Answer:
    """The same answer, with a cut in place of the end of a stream that has said nothing."""
    if not (rest := answer.rest):
        return answer
    begun = False

    def marked(chunk: bytes) -> bytes:
        nonlocal begun
        opening = _OPENING.match(chunk)
        assert opening
        begun = opening.end() < len(chunk)
        return opening[0] + BARE_CUT if _ENDING.match(chunk, opening.end()) else chunk

    async def read() -> bytes:
        return await rest() if begun else marked(await rest())

    body = marked(answer.body)
    return answer._replace(body=body, rest=rest if begun else read)
