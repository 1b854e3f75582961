"""The fields of vLLM's stream events that resuming reads and edits."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._native import contains
from ..answers import start_of_event
from ..events import Event, encode_event, object_at, objects_at
from ..failures import bad_answer

FieldPath = tuple[object, ...]

STOP_REASON = "recomputed"
# An event that reports a preemption, and adds nothing to the answer.
PREEMPTED = encode_event({"choices": [{"index": 0, "stop_reason": STOP_REASON}]})

# Neither can match the model's text, in which JSON escapes every quote.
_PREEMPTION = re.compile(rb'"stop_reason"\s*:\s*"recomputed"')
_TOKEN_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')
_ONLY_TOKEN_IDS = re.compile(rb'(?m)^data:.*"delta":\{\},"logprobs":null,"finish_reason":null.*\n\n')


class Fragment(NamedTuple):
    """Text or a list, at `holder[key]`, that continues the last fragment with the same `path`."""

    path: FieldPath
    holder: dict[str, Any]
    key: str


def has_preemption(data: bytes) -> bool:
    return contains(data, b'"recomputed"') and bool(_PREEMPTION.search(data))


def split_at_preemption(chunk: bytes) -> tuple[bytes, bytes]:
    """The events before the one that reports a preemption, and the rest."""
    found = _PREEMPTION.search(chunk)
    assert found
    start = start_of_event(chunk, found.start())
    return chunk[:start], chunk[start:]


def without_token_ids(chunk: bytes) -> bytes:
    """What vLLM would have sent if it had not been asked for them, which may be nothing."""
    if contains(chunk, b'"delta":{},'):  # A parser is holding its text back.
        chunk = _ONLY_TOKEN_IDS.sub(b"", chunk)
    return _TOKEN_IDS.sub(b'token_ids":null', chunk)


def choice_of(event: Event) -> dict[str, Any]:
    """A hand-off is for one sequence, so an event has one choice at most."""
    choices = objects_at(event, "choices")
    if len(choices) > 1:
        raise bad_answer("a worker", "several choices for one sequence")
    return choices[0] if choices else {}


def tool_calls_of(choice: dict[str, Any]) -> list[dict[str, Any]]:
    return objects_at(object_at(choice, "delta"), "tool_calls")


def fragments_of(choice: dict[str, Any]) -> Iterator[Fragment]:
    delta, logprobs = object_at(choice, "delta"), object_at(choice, "logprobs")
    found = [Fragment((key,), choice, key) for key in ("text", "token_ids")]
    found += [Fragment(("delta", key), delta, key) for key in delta if key not in ("role", "tool_calls")]
    found += [Fragment(("logprobs", key), logprobs, key) for key in logprobs]
    for call in tool_calls_of(choice):
        function = object_at(call, "function")
        found += [Fragment(("tool_calls", str(call.get("index")), key), function, key) for key in function]
    for fragment in found:
        if (value := fragment.holder.get(fragment.key)) and isinstance(value, str | list):
            yield fragment


def is_empty(choice: dict[str, Any]) -> bool:
    """Whether it neither adds to the answer nor ends it."""
    return not (any(fragments_of(choice)) or choice.get("finish_reason") or choice.get("stop_reason"))


def prompt_ids_of(event: Event) -> list[Any]:
    """A chat has them beside its choices, and a completion in its choice."""
    ids = event.get("prompt_token_ids") or choice_of(event).get("prompt_token_ids")
    return ids if isinstance(ids, list) else []
