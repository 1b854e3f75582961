"""One body to both workers at once, which meet in a room on prefill's bootstrap server: SGLang."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from ..answers import DONE, Answer, answer_of, encode_event, events_of, object_of, parsed, rewritten
from ..attempt import Attempt
from ..failures import bad_answer, bad_request
from ..request import CompletionRequest
from ..upstream import UpstreamRequest
from .base import BootstrappedFlow, finish_and_close

_LOGPROBS = "input_token_logprobs"
_MAX_IN_BATCH = 1 << 14


class Bootstrap(BootstrappedFlow):
    routes = (*BootstrappedFlow.routes, "/generate")
    is_vllm = False

    async def begin(self, attempt: Attempt) -> Answer:
        request, prefiller = attempt.request, self._fleet.prefill.pick(attempt.request, attempt.failed)
        host, _, port = str(self._bootstrap_server(prefiller.url).address).rpartition(":")
        if size := _batch_size(request):
            rooms = [secrets.randbits(63) for _ in range(size)]
            body = request.body(
                bootstrap_host=[host] * size, bootstrap_port=[int(port)] * size, bootstrap_room=rooms
            )
        else:
            body = request.body(
                bootstrap_host=host, bootstrap_port=int(port), bootstrap_room=secrets.randbits(63)
            )
        with_logprobs = request.route == "/generate" and request.value("return_logprob")
        prefill, decode = await self._send_to_both(attempt, prefiller, body, body)
        if not with_logprobs:
            return await self._answer_during(attempt, decode, finish_and_close(prefill))
        prefilled = asyncio.Event()
        answer = await self._answer_during(attempt, decode, _finish(prefill, prefilled))
        await prefilled.wait()
        return await _with_prompt_logprobs(answer, await answer_of(prefill))


def _batch_size(request: CompletionRequest) -> int:
    """0 unless the request is a batch."""
    if request.route != "/generate":
        return 0
    size = len(request.prompts("text", _MAX_IN_BATCH) or request.prompts("input_ids", _MAX_IN_BATCH))
    if not size:
        return 0
    if size > _MAX_IN_BATCH:
        raise bad_request(f"a batch may have at most {_MAX_IN_BATCH:,} prompts")
    sampling = request.value("sampling_params")
    for params in sampling if isinstance(sampling, list) else [sampling]:
        if isinstance(params, dict) and params.get("n") not in (None, 1):
            raise bad_request("a batch cannot have n above 1: SGLang would put an item's samples in one room")
    return size


async def _finish(upstream: UpstreamRequest, ended: asyncio.Event) -> None:
    try:
        await finish_and_close(upstream)
    finally:
        ended.set()


async def _with_prompt_logprobs(answer: Answer, prefill: Answer) -> Answer:
    """Only prefill has seen the prompt's logits, so its log-probabilities go in front of decode's."""
    firsts: dict[int, list[Any]] = {}
    from_prefill = [_indexed(item) async for item in events_of(prefill)] if prefill.rest else _items(prefill)
    for index, item in from_prefill:
        firsts.setdefault(index, _logprobs(item))

    def join(index: int, item: dict[str, Any]) -> dict[str, Any]:
        if isinstance(item.get("meta_info"), dict) and firsts.get(index):
            item["meta_info"][_LOGPROBS] = firsts[index] + _logprobs(item)
        return item

    if not answer.rest:
        items = [join(index, item) for index, item in _items(answer)]
        return answer._replace(body=rewritten(items if _is_list(answer) else items[0]))

    async def joined() -> AsyncGenerator[bytes, None]:
        async for item in events_of(answer):
            yield encode_event(join(*_indexed(item)))
        yield DONE

    events = joined()
    return answer._replace(body=await anext(events), rest=lambda: anext(events, b""))


def _is_list(answer: Answer) -> bool:
    return answer.body.lstrip().startswith(b"[")


def _items(answer: Answer) -> list[tuple[int, dict[str, Any]]]:
    if _is_list(answer):
        return list(enumerate(parsed(answer.body, list[dict[str, Any]])))
    return [(0, object_of(answer.body))]


def _indexed(item: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    if not isinstance(index := item.get("index") or 0, int):
        raise bad_answer("a worker", "an index that is not an integer")
    return index, item


def _logprobs(item: dict[str, Any]) -> list[Any]:
    meta = item.get("meta_info")
    logprobs = meta.get(_LOGPROBS) if isinstance(meta, dict) else None
    if not isinstance(logprobs, list | None):
        raise bad_answer("a worker", f"{_LOGPROBS} that are not a list")
    return logprobs or []
