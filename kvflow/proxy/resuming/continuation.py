"""Resuming a stream with a prompt that has the tokens so far at its end.

They are the worker's own token ids, since text may be tokenised differently from how it was generated.
"""

import dataclasses
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from ..answers import DONE, event, object_of
from ..encoding import decode, encode
from ..job import Job
from ..upstream import Server
from .events import Event, choice_of, is_empty, object_at, pieces_of
from .transcript import Sent

_CHAT = "/v1/chat/completions"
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


def can_continue(job: Job) -> bool:
    chat = job.route == _CHAT
    # A completion's log-probabilities have offsets into its text, which would start again.
    others = job.fields.keys() - _CONTINUABLE_FIELDS - ({"logprobs"} if chat else set())
    if any(job.value(name) not in (None, _NEUTRAL_VALUES.get(name)) for name in others):
        return False
    try:
        _limits_of(job)
        messages = decode(job.fields.get("messages", b"[]"), list[_Message])
    except ValueError:
        return False
    # Token ids do not carry images or sound.
    contents = (message.content for message in messages if isinstance(message.content, list))
    return all(part.type == "text" for content in contents for part in content)


async def continuing_job(job: Job, sent: Sent, worker: Server) -> Job | None:
    """The request for the rest of the answer, unless that might differ. Raises Failure."""
    ids = sent.answer_ids
    if not (ids and sent.prompt_ids and can_continue(job)):
        return None
    chat, limits = job.route == _CHAT, _limits_of(job)
    text = "".join(map(str, sent.items.get(("delta", "content") if chat else ("text",), ())))
    most = (limits.max_completion_tokens or limits.max_tokens) if chat else limits.max_tokens
    most = most or (None if chat else _DEFAULT_MAX_TOKENS)
    if (most and most <= len(ids)) or _may_begin_a_stop(text, limits.stop):
        return None
    if not await _detokenizes_to(worker, job, ids, text):
        return None
    changes: dict[str, object] = {"min_tokens": max((limits.min_tokens or 0) - len(ids), 0)}
    if most:
        changes["max_tokens"] = most - len(ids)
        if limits.max_completion_tokens:
            changes["max_completion_tokens"] = most - len(ids)
    if chat:
        return dataclasses.replace(job.changed(**changes), prompt_ids=sent.prompt_ids + ids)
    return job.changed(**changes, prompt=sent.prompt_ids + ids)


async def continued(
    parts: AsyncGenerator[Event, None], sent: Sent, cut: Event
) -> AsyncGenerator[bytes, None]:
    """`sent` includes `cut`, the last event before, which has the text that the worker was holding back."""
    if any(pieces_of(choice := choice_of(cut))):
        choice |= {"finish_reason": None, "stop_reason": None}
        cut.pop("kv_transfer_params", None)
        sent.adopt(cut)
        yield event(cut)
    async for part in parts:
        choice = choice_of(part)
        if not (choice and is_empty(choice)):
            sent.adopt(part)
            _recount(object_at(part, "usage"), len(sent.prompt_ids), len(sent.answer_ids))
            yield event(part)
    yield DONE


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


async def _detokenizes_to(worker: Server, job: Job, ids: list[Any], text: str) -> bool:
    """Whether the tokens are just that text. If not, a parser has taken some, or they end mid-character."""
    body = encode({"model": job.value("model"), "tokens": ids})
    decoded = object_of((await worker.ask("POST", "/detokenize", job.headers, body)).body).get("prompt")
    # Some tokenizers drop the space that a text begins with.
    return text in (decoded, f" {decoded}") and not text.endswith("\N{REPLACEMENT CHARACTER}")


def _limits_of(job: Job) -> _Limits:
    return msgspec.convert(
        {name: job.value(name) for name in _Limits.__struct_fields__}, _Limits, strict=False
    )
