"""A hand-off is for one sequence, so a prompt list or `n` above 1 becomes several requests and one answer."""

import asyncio
import dataclasses
from typing import Any

import msgspec

from .._util.tasks import together
from .answers import DONE, Answer, encode_event, events_of, object_of, objects_at, rewritten
from .attempt import Attempt
from .failures import bad_answer, bad_request, too_large
from .flows import Flow
from .request import CompletionRequest, nbytes_in
from .resuming import ResumableAnswer

_MAX_CHOICES = 256


def split(request: CompletionRequest, max_nbytes: int) -> tuple[list[CompletionRequest], int]:
    """Give a request for each choice, in the order of their indices, and how many there are to a prompt."""
    # SGLang's own route numbers its batches itself, and beam search makes no hand-off.
    if request.route == "/generate" or request.value("use_beam_search"):
        return [request], 1
    prompts, n = _prompts(request), _choices(request)
    count = (len(prompts) or 1) * n
    if count == 1:
        return [request], 1
    if count > _MAX_CHOICES:
        raise bad_request(f"a request may ask for at most {_MAX_CHOICES} choices (prompts times n)")
    shared = {name: value for name, value in request.fields.items() if not (prompts and name == "prompt")}
    if count * nbytes_in(shared) + n * sum(map(len, prompts)) > max_nbytes:
        raise too_large(f"the body, repeated for each of {count} choices,", max_nbytes)
    bare = dataclasses.replace(request, fields=shared, weight=1 + (request.weight - 1) / (len(prompts) or 1))
    seed, choices = _seed(request), []
    for index in range(count):
        changes: dict[str, object] = {"n": 1, "prompt": prompts[index // n]} if prompts else {"n": 1}
        if seed is not None:  # As vLLM numbers them. With one seed, all choices would be the same.
            changes["seed"] = seed + index % n
        choices.append(dataclasses.replace(bare, id=f"{request.id}-{index}").changed(**changes))
    return choices, n


def _prompts(request: CompletionRequest) -> list[msgspec.Raw]:
    embeds = request.value("prompt_embeds")
    if embeds and (request.value("prompt") or (isinstance(embeds, list) and len(embeds) > 1)):
        raise bad_request("send each of several prompt_embeds in a request of its own")
    return request.prompts("prompt", _MAX_CHOICES) if request.route == "/v1/completions" else []


def _choices(request: CompletionRequest) -> int:
    if (n := request.value("n")) is None:
        return 1
    if (count := _integer(n) or 0) < 1:
        raise bad_request(f"n must be a whole number, 1 or more, not {n!r:.40}")
    return count


def _seed(request: CompletionRequest) -> int | None:
    if (seed := _integer(request.value("seed"))) and seed.bit_length() > 64:
        raise bad_request("a seed has at most 64 bits")
    return seed


def _integer(value: object) -> int | None:
    """Workers take 2.0 and "2" for 2, so the proxy must too."""
    try:
        return msgspec.convert(value, int, strict=False)
    except ValueError:
        return None


async def join(attempts: list[Attempt], n: int, flow: Flow) -> Answer:
    """Run the choices side by side, and merge their answers. If one fails, all do."""
    merger = _Merger(n)
    answers = await together(ResumableAnswer(flow, attempt).begin for attempt in attempts)
    first = answers[0]
    if any(bool(answer.rest) != bool(first.rest) for answer in answers):
        raise bad_answer("the workers", "a stream for some choices and none for others")
    if not first.rest:
        return first._replace(body=merger.whole([object_of(answer.body) for answer in answers]))
    for index, (attempt, answer) in enumerate(zip(attempts, answers, strict=True)):
        attempt.add_cleanup(merger.follow(index, answer).cancel)
    return first._replace(body=await merger.read(), rest=merger.read)


class _Merger:
    def __init__(self, n: int) -> None:
        self._n = n
        self._id: object = None
        self._usages: dict[int, dict[str, Any]] = {}
        self._usage_event: dict[str, Any] | None = None
        self._events: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(16)
        self._open_streams = 0

    def whole(self, bodies: list[dict[str, Any]]) -> bytes:
        choices = [choice for index, body in enumerate(bodies) for choice in self._renumber(index, body)]
        usage = {"usage": self._usage()} if self._usages else {}
        return rewritten(bodies[0] | {"choices": choices} | usage)

    def follow(self, index: int, answer: Answer) -> asyncio.Task[None]:
        self._open_streams += 1
        return asyncio.create_task(self._pump(index, answer), name="kvflow-proxy")

    async def read(self) -> bytes:
        while self._open_streams:
            item = await self._events.get()
            if isinstance(item, Exception):
                raise item
            if item:
                return item
            self._open_streams -= 1
            if not self._open_streams:
                last = self._usage_event
                return encode_event(last | {"usage": self._usage()}) + DONE if last else DONE
        return b""

    async def _pump(self, index: int, answer: Answer) -> None:
        try:
            async for message in events_of(answer):
                if not self._renumber(index, message) and message.get("usage"):
                    self._usage_event = message
                else:
                    await self._events.put(encode_event(message))
        except Exception as error:  # Of any kind, or the reader would wait for ever.
            await self._events.put(error)
        else:
            await self._events.put(None)

    def _renumber(self, index: int, message: dict[str, Any]) -> list[dict[str, Any]]:
        choices = objects_at(message, "choices")
        for choice in choices:
            choice["index"] = index
        if "id" in message:
            message["id"] = self._id = self._id or message["id"]
        if isinstance(message.get("usage"), dict):
            self._usages[index] = message["usage"]
        return choices

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        total: dict[str, Any] = {}
        for index, usage in self._usages.items():
            _add(total, {k: v for k, v in usage.items() if not (index % self._n and k.startswith("prompt"))})
        counts = [total.get("prompt_tokens"), total.get("completion_tokens")]
        return total | {"total_tokens": sum(count for count in counts if isinstance(count, int))}


def _add(total: dict[str, Any], counts: dict[str, Any]) -> None:
    for name, count in counts.items():
        so_far = total.get(name)
        if isinstance(count, dict) and isinstance(so_far, dict | None):
            total[name] = so_far or {}
            _add(total[name], count)
        elif isinstance(count, int) and isinstance(so_far, int):
            total[name] = so_far + count
        elif so_far is None:
            total[name] = count
