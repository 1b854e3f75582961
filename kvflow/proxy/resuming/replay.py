"""Resuming a stream by running its request again, and checking that it says the same up to the cut.

The worker's sampler and parsers go through the whole answer, so this is exact for any request. But one
that samples without a seed seldom repeats itself.
"""

import copy
from collections.abc import AsyncGenerator

from ..answers import DONE, event
from ..failures import Failure
from .events import BARE_CUT, STOP_REASON, Event, Path, choice_of, is_empty, pieces_of, tool_calls_of
from .transcript import Sent, comparable


async def replayed(
    parts: AsyncGenerator[Event, None], sent: Sent, diverged: Failure
) -> AsyncGenerator[bytes, None]:
    """Give what comes after `sent`. Raises `diverged` before anything that does not follow from it."""
    repeated: dict[Path, int] = dict.fromkeys(sent.items, 0)
    calls_begun = {path[1] for path in sent.items if path[0] == "tool_calls"}

    def behind() -> bool:
        return any(count < len(sent.items[path]) for path, count in repeated.items())

    async for part in parts:
        choice = choice_of(part)
        if choice.get("stop_reason") == STOP_REASON and behind():
            yield BARE_CUT
            return
        for path, holder, key in pieces_of(choice):
            if path in repeated:
                start, piece = repeated[path], holder[key]
                expected = sent.items[path][start : start + len(piece)]
                if comparable(piece[: len(expected)]) != expected:
                    raise copy.copy(diverged)
                repeated[path] += len(expected)
                holder[key] = piece[len(expected) :]
        if choice and is_empty(choice):
            continue
        if behind():
            raise copy.copy(diverged)
        for call in tool_calls_of(choice):
            if str(call.get("index")) in calls_begun:  # Each run makes up its own id.
                call.pop("id", None)
                call.pop("type", None)
        sent.adopt(part)
        yield event(part)
    if behind():
        raise copy.copy(diverged)
    yield DONE
