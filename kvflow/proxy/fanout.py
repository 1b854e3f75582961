"""A hand-off is for one sequence, so a prompt list or `n` above 1 becomes several requests and one answer."""

import asyncio
import dataclasses
from functools import partial
from typing import Any

import msgspec

from .._util.tasks import together
from .answers import DONE, Answer, event, events_of, object_of, rewritten
from .attempt import Attempt
from .encoding import encode
from .failures import bad_answer, bad_request, too_large
from .job import Job, nbytes_in
from .resuming import Resumer

_MAX_PARTS = 256


def split(job: Job, most_nbytes: int) -> tuple[list[Job], int]:
    """Give a job for each choice, in the order of their indices, and how many there are to a prompt."""
    # SGLang's own route numbers its batches itself, and beam search makes no hand-off.
    if job.route == "/generate" or job.value("use_beam_search"):
        return [job], 1
    prompts, n = _prompts(job), _choices(job)
    count = (len(prompts) or 1) * n
    if count == 1:
        return [job], 1
    if count > _MAX_PARTS:
        raise bad_request(f"a request may ask for at most {_MAX_PARTS} choices (prompts times n)")
    shared = {name: value for name, value in job.fields.items() if not (prompts and name == "prompt")}
    if count * nbytes_in(shared) + n * sum(map(len, prompts)) > most_nbytes:
        raise too_large(f"the body, repeated for each of {count} choices,", most_nbytes)
    seed, parts = _seed(job), []
    for index in range(count):
        changes: dict[str, object] = {"n": 1, "prompt": prompts[index // n]} if prompts else {"n": 1}
        if seed is not None:  # As vLLM numbers them. With one seed, all choices would be the same.
            changes["seed"] = seed + index % n
        fields = shared | {name: msgspec.Raw(encode(value)) for name, value in changes.items()}
        weight = 1 + (job.weight - 1) / (len(prompts) or 1)
        parts.append(dataclasses.replace(job, id=f"{job.id}-{index}", fields=fields, weight=weight))
    return parts, n


def _prompts(job: Job) -> list[msgspec.Raw]:
    embeds = job.value("prompt_embeds")
    if embeds and (job.value("prompt") or (isinstance(embeds, list) and len(embeds) > 1)):
        raise bad_request("send each of several prompt_embeds in a request of its own")
    return job.prompts("prompt", _MAX_PARTS) if job.route == "/v1/completions" else []


def _choices(job: Job) -> int:
    if (n := job.value("n")) is None:
        return 1
    if (count := _integer(n) or 0) < 1:
        raise bad_request(f"n must be a whole number, 1 or more, not {n!r:.40}")
    return count


def _seed(job: Job) -> int | None:
    if (seed := _integer(job.value("seed"))) and seed.bit_length() > 64:
        raise bad_request("a seed has at most 64 bits")
    return seed


def _integer(value: object) -> int | None:
    """Workers take 2.0 and "2" for 2, so the proxy must too."""
    try:
        return msgspec.convert(value, int, strict=False)
    except ValueError:
        return None


async def join(attempts: list[Attempt], n: int, resumer: Resumer) -> Answer:
    """If one part fails, so does the whole."""
    merger = _Merger(n)
    answers = await together(partial(resumer.begin, attempt) for attempt in attempts)
    first = answers[0]
    if any(bool(answer.rest) != bool(first.rest) for answer in answers):
        raise bad_answer("the workers", "a stream for some choices and none for others")
    if not first.rest:
        return first._replace(body=merger.whole([object_of(answer.body) for answer in answers]))
    for index, (attempt, answer) in enumerate(zip(attempts, answers, strict=True)):
        attempt.at_end(merger.follow(index, answer).cancel)
    return first._replace(body=await merger.read(), rest=merger.read)


class _Merger:
    def __init__(self, n: int) -> None:
        self._n = n
        self._id: object = None
        self._usages: dict[int, dict[str, Any]] = {}
        self._usage_event: dict[str, Any] | None = None
        self._events: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(16)
        self._open_streams = 0

    def whole(self, parts: list[dict[str, Any]]) -> bytes:
        choices = [choice for index, part in enumerate(parts) for choice in self._renumber(index, part)]
        usage = {"usage": self._usage()} if self._usages else {}
        return rewritten(parts[0] | {"choices": choices} | usage)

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
                usage = event(self._usage_event | {"usage": self._usage()}) if self._usage_event else b""
                return usage + DONE
        return b""

    async def _pump(self, index: int, answer: Answer) -> None:
        try:
            async for part in events_of(answer):
                if not self._renumber(index, part) and part.get("usage"):
                    self._usage_event = part
                else:
                    await self._events.put(event(part))
        except Exception as error:  # Of any kind, or the reader would wait for ever.
            await self._events.put(error)
        else:
            await self._events.put(None)

    def _renumber(self, index: int, part: dict[str, Any]) -> list[dict[str, Any]]:
        choices = part.get("choices") or []
        if not (isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
            raise bad_answer("a worker", "choices that are not a list of objects")
        for choice in choices:
            choice["index"] = index
        if "id" in part:
            part["id"] = self._id = self._id or part["id"]
        if isinstance(part.get("usage"), dict):
            self._usages[index] = part["usage"]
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
