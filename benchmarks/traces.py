"""Requests to replay, and what plain LRU finds among them.

A trace has a line of JSON for each request, with `input_length` in tokens and `hash_ids`, which name its
prefixes in blocks of 512 tokens. `timestamp` is in ms, and may be left out. A trace's name is its file's,
less the suffix.
"""

import json
import random
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

BLOCK_TOKENS = 512
SEEDED = "seeded"
CONVERSATIONS = "conversation_trace"  # Mooncake's public one, which the page and the targets name
_INTERVAL = 0.3  # seconds between requests that have no time of their own


class Request(NamedTuple):
    seconds: float  # when it arrives
    tokens: int
    blocks: list[int]  # an id stands for all the tokens up to its block's end; the last may not be whole


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[Request]

    @cached_property
    def prompts(self) -> list[list[int]]:
        """Each one's whole blocks."""
        return [request.blocks[: request.tokens // BLOCK_TOKENS] for request in self.requests]

    @cached_property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    def percent(self, blocks: int) -> float:
        return 100 * blocks * BLOCK_TOKENS / self.tokens


def read(path: Path) -> Trace:
    """JSON lines with `input_length` and `hash_ids`. Raises OSError, or ValueError naming the bad line."""
    requests = []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        try:
            request = json.loads(line)
            seconds = request["timestamp"] / 1000 if "timestamp" in request else number * _INTERVAL
            requests.append(
                Request(seconds, int(request["input_length"]), list(map(int, request["hash_ids"])))
            )
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"line {number} is not JSON with an input_length and a list of hash_ids"
            ) from None
    if not any((trace := Trace(path.stem, requests)).prompts):
        raise ValueError(f"no request has a whole block of {BLOCK_TOKENS} tokens")
    return trace


def seeded(requests: int) -> Trace:
    """Chats that grow turn by turn from a few system prompts. Some go on at once, some later, some never."""
    rng, ids = random.Random(0), count()
    systems = [list(islice(ids, rng.randint(1, 6))) for _ in range(20)]
    turns: list[tuple[float, list[int]]] = []
    while len(turns) < requests:
        when, prompt = float(len(turns)), systems[min(int(rng.expovariate(0.3)), len(systems) - 1)]
        mean_blocks = 16
        while True:
            prompt = prompt + list(islice(ids, 1 + min(int(rng.expovariate(1 / mean_blocks)), 100)))
            turns.append((when, prompt))
            if rng.random() < 0.45:
                break
            when, mean_blocks = when + rng.lognormvariate(5, 1.5), 3
    prompts = enumerate(prompt for _, prompt in sorted(turns)[:requests])
    half = BLOCK_TOKENS // 2
    return Trace(
        SEEDED, [Request(at * _INTERVAL, len(each) * BLOCK_TOKENS + half, each) for at, each in prompts]
    )


def lru_percent(trace: Trace, blocks: int) -> float:
    """The tokens that it finds in leading blocks. A prompt's tail counts as older than its head."""
    held: OrderedDict[int, None] = OrderedDict()
    found = 0
    for prompt in trace.prompts:
        found += next((at for at, block in enumerate(prompt) if block not in held), len(prompt))
        for block in reversed(prompt):
            held[block] = None
            held.move_to_end(block)
        while len(held) > blocks:
            held.popitem(last=False)
    return trace.percent(found)
