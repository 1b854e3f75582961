"""What only prefill knows of a prompt, put into decode's answer."""

import asyncio
import copy
import re
from collections.abc import Callable
from typing import Any

from .._native import contains
from .answers import Answer, give
from .calls import Call
from .events import (
    Event,
    edited,
    encode_event,
    events_in,
    object_at,
    object_of,
    objects_at,
    parsed,
    rewritten,
)
from .failures import bad_answer
from .http.downstream import Sink
from .protocols import COMPLETIONS, GENERATE, Protocol
from .request import Request

# Prefill answers at about the time of decode's first token.
_USAGE_TIMEOUT = 5.0
_CACHED = re.compile(rb'"(?:cached|cache_read_input)_tokens"')
_CHOSEN = "output_token_ids_logprobs"
_DATA = re.compile(rb"(?m)^(data: ?)(\{.*\})(?=\r?\n)")


class _HasUsage(Exception):
    """Its argument is a chunk that may have to wait for prefill."""


def has_cached_tokens(data: bytes) -> bool:
    return contains(data, b'"cache') and bool(_CACHED.search(data))


async def with_cached_tokens(answer: Answer, prefill: Call, protocol: Protocol) -> Answer:
    """To decode, all that was handed over looks cached. `answer` is as it came from decode."""
    rest = answer.rest
    theirs: Event | None = None

    async def joined(data: bytes) -> bytes:
        nonlocal theirs
        if theirs is None:
            await prefill.until_ended(_USAGE_TIMEOUT)
            theirs = _usage_of(prefill, protocol) if prefill.succeeded else {}
        if not (usage := theirs):
            return data
        if not rest:
            return _with_usage(data, usage, protocol)
        return _DATA.sub(lambda event: event[1] + _with_usage(event[2], usage, protocol), data)

    async def joined_rest(sink: Sink) -> None:
        def pass_on(chunk: bytes) -> asyncio.Future[None] | None:
            if has_cached_tokens(chunk):
                raise _HasUsage(chunk)
            return sink(chunk)

        assert rest
        while True:
            try:
                return await rest(pass_on)
            except _HasUsage as found:
                [chunk] = found.args
            await give(sink, await joined(chunk))

    body = await joined(answer.body) if has_cached_tokens(answer.body) else answer.body
    return Answer(answer.status, answer.headers, body, rest and joined_rest, answer.worker)


def _usage_of(prefill: Call, protocol: Protocol) -> Event:
    usage: Event = {}
    for message in _messages_of(prefill):
        usage |= _usage_in(message, protocol)
    # vLLM's hand-off tells decode the count, which it reports even if prefill was not started to.
    unsaid = b'"remote_prefill_cached_tokens"' in prefill.body and not has_cached_tokens(prefill.body)
    return {} if unsaid else usage


def _usage_in(message: Event, protocol: Protocol) -> Event:
    return object_at(object_at(message, protocol.envelope) or message, "usage")


def _with_usage(data: bytes, theirs: Event, protocol: Protocol) -> bytes:
    if not has_cached_tokens(data):
        return data
    usage = _usage_in(message := object_of(data), protocol)
    ours = {name: usage[name] for name in protocol.prompt_usage if name in usage}
    counts = {name: _like(ours[name], theirs.get(name)) for name in ours}
    usage |= counts
    return data if counts == ours else rewritten(message)


def _like(ours: object, theirs: object) -> object:
    """A stream leaves out the nulls that prefill's whole answer has."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {name: count for name, count in theirs.items() if count is not None or name in ours}
    return theirs


def wants_prompt_logprobs(request: Request) -> bool:
    fields = request.fields
    if request.protocol is GENERATE:
        return bool(request.value("return_logprob"))
    if "prompt_logprobs" in fields and request.value("prompt_logprobs") is not None:
        return True
    return "echo" in fields and bool(request.value("echo")) and _is_set(request.value("logprobs"))


def _is_set(logprobs: object) -> bool:
    """A completion's 0 asks for those of the tokens themselves."""
    return logprobs is not None and logprobs is not False


async def with_prompt_logprobs(answer: Answer, prefill: Call, protocol: Protocol) -> Answer:
    """SGLang's decode has not seen the prompt's logits, so prefill's log-probabilities go before its own."""
    joiner = {GENERATE: _joiner_of_items, COMPLETIONS: _joiner_of_choices}.get(protocol)
    if not joiner:
        return answer
    await prefill.until_ended()
    if failure := prefill.failure():
        raise copy.copy(failure)
    join = joiner(_messages_of(prefill))
    if answer.rest:
        return edited(answer, lambda event: encode_event(join(event, event.get("index") or 0)))
    items = [join(item, index) for index, item in enumerate(_items_of(answer.body))]
    return answer._replace(body=rewritten(items if _is_list(answer.body) else items[0]))


def _joiner_of_items(messages: list[Event]) -> Callable[[Event, object], Event]:
    """Each event of `/generate` has all of its item so far."""
    prompts: dict[int, Event] = {}
    for position, item in enumerate(messages):
        prompts.setdefault(_index(item.get("index", position)), object_at(item, "meta_info"))

    def join(item: Event, index: object) -> Event:
        meta, theirs = object_at(item, "meta_info"), prompts.get(_index(index), {})
        for name in meta.keys() & theirs.keys():
            if name.startswith("input_") and name.endswith("_logprobs"):
                meta[name] = _list_at(theirs, name) + _list_at(meta, name)
        # Prefill sampled the first token, and does not hand these over.
        if (chosen := _list_at(meta, _CHOSEN)) and not chosen[0]:
            chosen[:1] = _list_at(theirs, _CHOSEN)[:1] or chosen[:1]
        return item

    return join


def _joiner_of_choices(messages: list[Event]) -> Callable[[Event, object], Event]:
    """Prefill's lists end with the one token that it generated, which decode has too."""
    found = (
        object_at(choice, "logprobs") for message in messages for choice in objects_at(message, "choices")
    )
    theirs = next(filter(None, found), {})

    def join(message: Event, _: object) -> Event:
        for choice in objects_at(message, "choices"):
            ours = object_at(choice, "logprobs")
            for name in list(theirs) if ours else ():
                ours[name] = _list_at(theirs, name)[:-1] + _list_at(ours, name)
                del theirs[name]
        return message

    return join


def _messages_of(prefill: Call) -> list[Event]:
    return list(events_in(prefill.body)) if prefill.streams else _items_of(prefill.body)


def _is_list(body: bytes) -> bool:
    return body.lstrip().startswith(b"[")


def _items_of(body: bytes) -> list[Event]:
    return parsed(body, list[Event]) if _is_list(body) else [object_of(body)]


def _index(index: object) -> int:
    if not isinstance(index, int):
        raise bad_answer("a worker", "an index that is not an integer")
    return index


def _list_at(holder: Event, name: str) -> list[Any]:
    if not isinstance(values := holder.get(name) or [], list):
        raise bad_answer("a worker", f"{name} that are not a list")
    return values
