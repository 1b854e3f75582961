"""Resuming a stream by running its request again, and checking that it repeats what was already sent.

The worker's sampler and parsers go through the whole answer, so this is exact for any request. But one
that samples without a seed seldom repeats itself.
"""

import copy

from ..events import Event, encode_event
from ..failures import Failure
from ..protocols import DONE
from .events import PREEMPTED, STOP_REASON, FieldPath, choice_of, fragments_of, is_empty, tool_calls_of
from .transcript import SentAnswer, comparable


class Replay:
    """Gives what comes after `sent`. Raises `diverged` before anything that does not follow from it."""

    def __init__(self, sent: SentAnswer, diverged: Failure) -> None:
        self._sent, self._diverged = sent, diverged
        self._repeated: dict[FieldPath, int] = dict.fromkeys(sent.items, 0)
        self._calls_begun = {path[1] for path in sent.items if path[0] == "tool_calls"}

    def edit(self, event: Event) -> bytes:
        choice = choice_of(event)
        if choice.get("stop_reason") == STOP_REASON and self._behind():
            return PREEMPTED
        for path, holder, key in fragments_of(choice):
            if path in self._repeated:
                start, fragment = self._repeated[path], holder[key]
                expected = self._sent.items[path][start : start + len(fragment)]
                if comparable(fragment[: len(expected)]) != expected:
                    raise copy.copy(self._diverged)
                self._repeated[path] += len(expected)
                holder[key] = fragment[len(expected) :]
        if choice and is_empty(choice):
            return b""
        self._check_caught_up()
        for call in tool_calls_of(choice):
            if str(call.get("index")) in self._calls_begun:  # Each run makes up its own id.
                call.pop("id", None)
                call.pop("type", None)
        self._sent.relabel(event)
        return encode_event(event)

    def end(self) -> bytes:
        self._check_caught_up()
        return DONE

    def _behind(self) -> bool:
        return any(count < len(self._sent.items[path]) for path, count in self._repeated.items())

    def _check_caught_up(self) -> None:
        if self._behind():
            raise copy.copy(self._diverged)
