"""The parts of vLLM's stream events that resuming reads and edits."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..answers import event, start_of_event
from ..failures import bad_answer

Event = dict[str, Any]
Path = tuple[object, ...]

STOP_REASON = "recomputed"
# A cut that adds nothing to the answer.
BARE_CUT = event({"choices": [{"index": 0, "stop_reason": STOP_REASON}]})

# Neither can match the model's text, in which JSON escapes every quote.
_CUT = re.compile(rb'"stop_reason"\s*:\s*"recomputed"')
_TOKEN_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')
_ONLY_TOKEN_IDS = re.compile(rb'(?m)^data:.*"delta":\{\},"logprobs":null,"finish_reason":null.*\n\n')


class Piece(NamedTuple):
    """Text or a list, at `holder[key]`, that follows on from the last piece with the same `path`."""

    path: Path
    holder: dict[str, Any]
    key: str


def is_cut(data: bytes) -> bool:
    return b'"recomputed"' in data and bool(_CUT.search(data))


def split_at_cut(chunk: bytes) -> tuple[bytes, bytes]:
    """The events before the cut, and those from it on."""
    found = _CUT.search(chunk)
    assert found
    start = start_of_event(chunk, found.start())
    return chunk[:start], chunk[start:]


def without_token_ids(chunk: bytes) -> bytes:
    """What vLLM would have sent if it had not been asked for them, which may be nothing."""
    if b'"delta":{},' in chunk:  # A parser is holding its text back.
        chunk = _ONLY_TOKEN_IDS.sub(b"", chunk)
    return _TOKEN_IDS.sub(b'token_ids":null', chunk)


def choice_of(part: Event) -> dict[str, Any]:
    """A hand-off is for one sequence, so an event has one choice at most."""
    choices = _objects(part, "choices")
    if len(choices) > 1:
        raise bad_answer("a worker", "several choices for one sequence")
    return choices[0] if choices else {}


def object_at(holder: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := holder.get(key) or {}, dict):
        raise bad_answer("a worker", f"{key} that is not an object")
    return value


def tool_calls_of(choice: dict[str, Any]) -> list[dict[str, Any]]:
    return _objects(object_at(choice, "delta"), "tool_calls")


def pieces_of(choice: dict[str, Any]) -> Iterator[Piece]:
    delta, logprobs = object_at(choice, "delta"), object_at(choice, "logprobs")
    places = [Piece((key,), choice, key) for key in ("text", "token_ids")]
    places += [Piece(("delta", key), delta, key) for key in delta if key not in ("role", "tool_calls")]
    places += [Piece(("logprobs", key), logprobs, key) for key in logprobs]
    for call in tool_calls_of(choice):
        function = object_at(call, "function")
        places += [Piece(("tool_calls", str(call.get("index")), key), function, key) for key in function]
    for piece in places:
        if (value := piece.holder.get(piece.key)) and isinstance(value, str | list):
            yield piece


def is_empty(choice: dict[str, Any]) -> bool:
    """Whether it neither adds to the answer nor ends it."""
    return not (any(pieces_of(choice)) or choice.get("finish_reason") or choice.get("stop_reason"))


def prompt_ids_of(part: Event) -> list[Any]:
    """A chat has them beside its choices, and a completion in its choice."""
    ids = part.get("prompt_token_ids") or choice_of(part).get("prompt_token_ids")
    return ids if isinstance(ids, list) else []


def _objects(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
    values = holder.get(key) or []
    if not (isinstance(values, list) and all(isinstance(value, dict) for value in values)):
        raise bad_answer("a worker", f"{key} that are not a list of objects")
    return values
