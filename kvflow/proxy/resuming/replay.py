"""Resuming a stream by running its request again, and checking that it repeats what was already sent.

The worker's sampler and parsers go through the whole answer, so this is exact for any request. But one
that samples without a seed seldom repeats itself.
"""

import copy
from collections.abc import AsyncGenerator

from ..answers import DONE, encode_event
from ..failures import Failure
from .events import PREEMPTED, STOP_REASON, Event, FieldPath, choice_of, fragments_of, is_empty, tool_calls_of
from .transcript import SentAnswer, comparable


async def replayed(
    events: AsyncGenerator[Event, None], sent: SentAnswer, diverged: Failure
) -> AsyncGenerator[bytes, None]:
    """Give what comes after `sent`. Raises `diverged` before anything that does not follow from it."""
    repeated: dict[FieldPath, int] = dict.fromkeys(sent.items, 0)
    calls_begun = {path[1] for path in sent.items if path[0] == "tool_calls"}

    def behind() -> bool:
        return any(count < len(sent.items[path]) for path, count in repeated.items())

    async for event in events:
        choice = choice_of(event)
        if choice.get("stop_reason") == STOP_REASON and behind():
            yield PREEMPTED
            return
        for path, holder, key in fragments_of(choice):
            if path in repeated:
                start, fragment = repeated[path], holder[key]
                expected = sent.items[path][start : start + len(fragment)]
                if comparable(fragment[: len(expected)]) != expected:
                    raise copy.copy(diverged)
                repeated[path] += len(expected)
                holder[key] = fragment[len(expected) :]
        if choice and is_empty(choice):
            continue
        if behind():
            raise copy.copy(diverged)
        for call in tool_calls_of(choice):
            if str(call.get("index")) in calls_begun:  # Each run makes up its own id.
                call.pop("id", None)
                call.pop("type", None)
        sent.relabel(event)
        yield encode_event(event)
    if behind():
        raise copy.copy(diverged)
    yield DONE
