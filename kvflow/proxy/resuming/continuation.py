"""Resuming a stream with a prompt that has the tokens so far at its end.

They are the worker's own token ids, since text may be tokenised differently from how it was generated.
"""

import dataclasses
from typing import Any

import msgspec

from ..answers import Answer
from ..encoding import decode, encode
from ..events import Event, edited, encode_event, object_at, object_of
from ..http.upstream import UpstreamServer
from ..protocols import CHAT
from ..request import Request
from .events import choice_of, fragments_of, is_empty
from .transcript import SentAnswer

_DEFAULT_MAX_TOKENS = 16  # Of a completion. A chat runs to the end of the context.

# Moving tokens from the answer to the prompt changes nothing for these, or is made up for below.
_CONTINUABLE_FIELDS = frozenset(
    {"model", "prompt", "messages", "n", "stream", "stream_options", "user", "priority", "cache_salt"}
    | {"max_tokens", "max_completion_tokens", "min_tokens", "return_token_ids", "top_logprobs"}
    | {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "allowed_token_ids"}
    | {"stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"}
    | {"add_special_tokens", "add_generation_prompt", "chat_template", "chat_template_kwargs", "documents"}
)
# The others must be null, or have this value. That covers fields that the proxy has never heard of.
_NEUTRAL_VALUES = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "tool_choice": "none",
    "tools": [],
    "use_beam_search": False,
}


class _Content(msgspec.Struct):
    type: str


class _Message(msgspec.Struct):
    content: str | list[_Content] | None = None


class _Limits(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None


def can_continue(request: Request) -> bool:
    chat = request.protocol is CHAT
    # A completion's log-probabilities have offsets into its text, which would start again.
    others = request.fields.keys() - _CONTINUABLE_FIELDS - ({"logprobs"} if chat else set())
    if any(request.value(name) not in (None, _NEUTRAL_VALUES.get(name)) for name in others):
        return False
    try:
        _limits_of(request)
        messages = decode(request.fields.get("messages", b"[]"), list[_Message])
    except ValueError:
        return False
    # Token ids do not carry images or sound.
    contents = (message.content for message in messages if isinstance(message.content, list))
    return all(item.type == "text" for content in contents for item in content)


async def continuing_request(request: Request, sent: SentAnswer, worker: UpstreamServer) -> Request | None:
    """The request for the rest of the answer, unless that might differ. Raises Failure."""
    ids = sent.answer_ids
    if not (ids and sent.prompt_ids and can_continue(request)):
        return None
    chat, limits = request.protocol is CHAT, _limits_of(request)
    text = "".join(map(str, sent.items.get(("delta", "content") if chat else ("text",), ())))
    max_tokens = (limits.max_completion_tokens or limits.max_tokens) if chat else limits.max_tokens
    max_tokens = max_tokens or (None if chat else _DEFAULT_MAX_TOKENS)
    if (max_tokens and max_tokens <= len(ids)) or _may_begin_a_stop(text, limits.stop):
        return None
    if not await _detokenizes_to(worker, request, ids, text):
        return None
    changes: dict[str, object] = {"min_tokens": max((limits.min_tokens or 0) - len(ids), 0)}
    if max_tokens:
        changes["max_tokens"] = max_tokens - len(ids)
        if limits.max_completion_tokens:
            changes["max_completion_tokens"] = max_tokens - len(ids)
    if chat:
        return dataclasses.replace(request.changed(**changes), prompt_ids=sent.prompt_ids + ids)
    return request.changed(**changes, prompt=sent.prompt_ids + ids)


def continued(answer: Answer, sent: SentAnswer, preemption: Event) -> Answer:
    """`sent` already includes `preemption`, the event with the text that the worker was holding back."""

    def edit(event: Event) -> bytes:
        if (choice := choice_of(event)) and is_empty(choice):
            return b""
        sent.relabel(event)
        _recount(object_at(event, "usage"), len(sent.prompt_ids), len(sent.answer_ids))
        return encode_event(event)

    held_back = b""
    if any(fragments_of(choice := choice_of(preemption))):
        choice |= {"finish_reason": None, "stop_reason": None}
        preemption.pop("kv_transfer_params", None)
        sent.relabel(preemption)
        held_back = encode_event(preemption)
    return edited(answer, edit)._replace(body=held_back)


def _recount(usage: dict[str, Any], prompt_tokens: int, earlier_tokens: int) -> None:
    if isinstance(usage.get("completion_tokens"), int):
        usage["prompt_tokens"] = prompt_tokens
        usage["completion_tokens"] += earlier_tokens
    details = object_at(usage, "prompt_tokens_details")
    details |= {name: min(count, prompt_tokens) for name, count in details.items() if isinstance(count, int)}


def _may_begin_a_stop(text: str, stop: str | list[str] | None) -> bool:
    """The worker would not see a stop string that begins in its prompt."""
    stops = [stop] if isinstance(stop, str) else stop or []
    return any(text.endswith(each[:end]) for each in stops for end in range(1, min(len(each), len(text) + 1)))


async def _detokenizes_to(worker: UpstreamServer, request: Request, ids: list[Any], text: str) -> bool:
    """Whether the tokens are just that text. If not, a parser has taken some, or they end mid-character."""
    body = encode({"model": request.value("model"), "tokens": ids})
    decoded = object_of((await worker.ask("POST", "/detokenize", request.headers, body)).body).get("prompt")
    # Some tokenizers drop the space that a text begins with.
    return text in (decoded, f" {decoded}") and not text.endswith("\N{REPLACEMENT CHARACTER}")


def _limits_of(request: Request) -> _Limits:
    return msgspec.convert(
        {name: request.value(name) for name in _Limits.__struct_fields__}, _Limits, strict=False
    )
