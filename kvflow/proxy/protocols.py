"""What the proxy knows of each API that clients speak. A route is a row in one of the tables at the end.

No pattern here can match a model's text, in which JSON escapes every quote and line break.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._native import contains
from .encoding import encode
from .failures import Failure

DONE = b"data: [DONE]\n\n"

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    400: "invalid_request_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_ANTHROPIC_STATUSES = {kind.encode(): status for status, kind in _ANTHROPIC_TYPES.items()}
_STATUS = re.compile(rb'"(?:status_)?code": ?"?([45]\d\d)\b')
_INVALID = re.compile(rb'"error": ?\{[^{}]*"code": ?"invalid_')
_TYPE = re.compile(rb'"type": ?"(\w+_(?:error|large))"')
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,18})')

_ERROR_OBJECT = rb'data: ?\{ ?(?:"error" ?: ?[{"]|"object": ?"error")'
_UNFINISHED = re.compile(rb'"finish_reason"\s*:\s*null')
_DONE = re.compile(rb"\ndata:\s*\[DONE\]")


def _openai_error(failure: Failure) -> dict[str, Any]:
    other = "invalid_request_error" if failure.status < 500 else "server_error"
    kind = _OPENAI_TYPES.get(failure.status, other)
    return {"error": {"message": _text_of(failure), "type": kind, "param": None, "code": failure.cause}}


def _anthropic_error(failure: Failure) -> dict[str, Any]:
    other = "invalid_request_error" if failure.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(failure.status, other)
    return {"type": "error", "error": {"type": kind, "message": _text_of(failure), "code": failure.cause}}


def _text_of(failure: Failure) -> str:
    return str(failure).encode(errors="replace").decode()


def _data_event(error: dict[str, Any], _: bytes) -> bytes:
    return b"data: %b\n\n" % encode(error)


def _named_event(error: dict[str, Any], last: bytes) -> bytes:
    return b"event: error\n" + _data_event(error, last)


def _responses_event(error: dict[str, Any], last: bytes) -> bytes:
    """The API has the error's fields at the top, but its clients raise only if they find `error`."""
    numbers = _SEQUENCE_NUMBER.findall(last)
    event = error["error"] | {"type": "error", "sequence_number": int(numbers[-1]) + 1 if numbers else 0}
    return _named_event(event | error, last)


def _has_finished(last: bytes) -> bool:
    at = last.rfind(b'"finish_reason"')
    return at < 0 or not _UNFINISHED.match(last, at) or bool(_DONE.search(last, at))


def _lines(pattern: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"(?m)^(?:%b)" % pattern)


def _run_of(event: bytes = rb"(?!)") -> re.Pattern[bytes]:
    """Such events, and the blank lines and keep-alive comments between them."""
    return re.compile(rb"(?:\s|:.*\n|%b)*+" % event)


@dataclass(frozen=True, eq=False)
class Protocol:
    # A request.
    prompt: tuple[str, ...] = ()  # The fields that make its prompt, in the order that they are rendered.
    one_token: Mapping[str, object] = field(default_factory=dict)  # The changes that ask only for a prefill.
    follows: str = ""  # The field that names a stored answer to go on from.
    has_choices: bool = False  # It has `n`, and its answer has `choices`.

    # An answer.
    envelope: str = ""  # The field in which an event holds the answer, with its usage.
    prompt_usage: tuple[str, ...] = ()  # The fields of the usage that depend on what was cached.

    # How an answer begins, after a stream's opening, if vLLM aborted it before its first token.
    aborted: re.Pattern[bytes] | None = None

    # A stream.
    opening: re.Pattern[bytes] = field(default_factory=_run_of)  # What may come before the first token.
    error: re.Pattern[bytes] = field(default_factory=lambda: _lines(_ERROR_OBJECT))
    has_ended: Callable[[bytes], object] = _has_finished  # Given its last events.
    done: bytes = DONE

    # The proxy's own errors. An event is made from the object, and from what the client was last sent.
    error_object: Callable[[Failure], dict[str, Any]] = _openai_error
    error_event: Callable[[dict[str, Any], bytes], bytes] = _data_event

    def is_closed_by(self, events: bytes) -> bool:
        return bool(events.endswith(self.done) if self.done else self.has_ended(events))

    def was_turned_away(self, start: bytes) -> bool:
        """A vLLM that drains passes its health checks, and gives new requests a 200 with no token."""
        if not (self.aborted and (contains(start, b'"abort"') or contains(start, b'"output_tokens":0'))):
            return False
        opening = self.opening.match(start)
        return bool(opening and self.aborted.match(start, opening.end()))


def may_have_error(events: bytes) -> bool:
    """A quick test, which is true wherever a protocol's `error` matches."""
    return contains(events, b"error") or contains(events, b'"abort"')


def status_in(error: bytes) -> int:
    """The status that an error event stands for."""
    if found := _STATUS.search(error):
        return int(found[1])
    if _INVALID.search(error):
        return 400
    return _ANTHROPIC_STATUSES.get(found[1], 500) if (found := _TYPE.search(error)) else 500


# Some connectors hand over only a prefill that ended on its length, so it may not stop sooner.
_ONE_TOKEN = {"stream": False, "max_tokens": 1, "min_tokens": 1}
_CHOICE_ABORTED = re.compile(rb'(?:data:|(?=\{.*"completion_tokens":0\b)).*"finish_reason":"abort"')

COMPLETIONS = Protocol(
    prompt=("prompt",),
    one_token=_ONE_TOKEN,
    has_choices=True,
    prompt_usage=("prompt_tokens_details",),
    aborted=_CHOICE_ABORTED,
)
CHAT = Protocol(
    prompt=("tools", "documents", "messages"),
    one_token=_ONE_TOKEN,
    has_choices=True,
    prompt_usage=("prompt_tokens_details",),
    aborted=_CHOICE_ABORTED,
    # The search for the role stops early, since all of the prompt's token ids may follow it.
    opening=_run_of(
        rb'data:.{0,1000}?"delta": ?\{(?:"\w+": ?null, ?)*"role": ?"\w+", ?"content": ?""'
        rb'(?:, ?"\w+": ?null)*\}.*?"finish_reason": ?null.*\n'
    ),
)
RESPONSES = Protocol(
    prompt=("instructions", "tools", "input"),
    one_token={
        "stream": False,
        "max_output_tokens": 1,
        "ignore_eos": True,
        "store": False,
        "background": False,
    },
    follows="previous_response_id",
    envelope="response",
    prompt_usage=("input_tokens_details",),
    # Only the last usage counts, since the client's own tools are echoed before it.
    aborted=re.compile(
        rb'(?:\{|event: response\.completed\ndata:)(?>.*"usage":\{)'
        rb'.*"output_tokens":0,"output_tokens_details"'
    ),
    opening=_run_of(rb"event: ?response\.(?:created|queued|in_progress)\r?\ndata:.*\n"),
    error=_lines(rb"event: ?(?:error|response\.failed)\r?$|" + _ERROR_OBJECT),
    has_ended=re.compile(rb'"type": ?"response\.(?:completed|incomplete|cancelled)"|\[DONE\]\s*$').search,
    done=b"",
    error_event=_responses_event,
)
MESSAGES = Protocol(
    prompt=("tools", "system", "messages"),
    one_token=_ONE_TOKEN,
    envelope="message",
    prompt_usage=("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    aborted=re.compile(rb'(?:\{|event: message_delta\ndata:)(?!.*"stop_reason":").*"output_tokens":0\b'),
    opening=_run_of(rb"event: ?(?:message_start|ping)\r?\ndata:.*\n"),
    error=_lines(rb"event: ?error\r?$|" + _ERROR_OBJECT),
    has_ended=re.compile(rb'"type": ?"message_stop"|\[DONE\]\s*$').search,
    done=b"",
    error_object=_anthropic_error,
    error_event=_named_event,
)
# SGLang's own. It reports a failed transfer as a finish reason, with a status.
GENERATE = Protocol(
    prompt=("text", "input_ids"),
    error=_lines(rb'data:.*"finish_reason": ?\{"type": ?"abort".*"status_code": ?5\d\d|' + _ERROR_OBJECT),
)
STORED = replace(RESPONSES, prompt=(), aborted=None)  # A response that is fetched again.
PLAIN = Protocol()

# These routes are handed from prefill to decode.
GENERATING = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
}

# These generate nothing, and pass to one worker. No other route of a worker's is open to clients.
PASSING: dict[tuple[str, str], Protocol] = {
    **{("POST", f"{v1}/{name}"): PLAIN for v1 in ("", "/v1") for name in ("tokenize", "detokenize")},
    **{("POST", f"{v1}/{name}"): PLAIN for v1 in ("", "/v1") for name in ("classify", "score", "rerank")},
    **{
        ("POST", path): PLAIN for path in ("/v1/embeddings", "/v2/embed", "/v2/rerank", "/pooling", "/encode")
    },
    **{("GET", path): PLAIN for path in ("/version", "/tokenizer_info", "/model_info", "/get_model_info")},
    ("POST", "/v1/messages/count_tokens"): Protocol(error_object=_anthropic_error),
}
