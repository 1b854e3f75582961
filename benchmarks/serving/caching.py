"""`python -m benchmarks.serving.caching SPEED BLOCKS DECODE_PORT PREFILL_PORT...`: workers that take time.

Each prefill worker has an LRU prefix cache of BLOCKS, and computes one request at a time, in the order of
their arrival, at SPEED tokens a second. Decode answers when the prefill that shares its room has ended.
"""

import asyncio
import json
import sys
import time
from collections import OrderedDict, defaultdict
from functools import partial
from typing import Any

import uvloop

from benchmarks.serving.server import INFO, Server
from benchmarks.traces import BLOCK_TOKENS

CHARS_PER_TOKEN = 4
_BLOCK_CHARS = BLOCK_TOKENS * CHARS_PER_TOKEN
_ID_CHARS = 8

_rooms: defaultdict[int, asyncio.Future[bytes]] = defaultdict(asyncio.Future)


def text_of(blocks: list[int], tokens: int) -> str:
    """Two prompts have the same text for as long as they have the same blocks."""
    return "".join(f"{block:<{_ID_CHARS}x}" * (_BLOCK_CHARS // _ID_CHARS) for block in blocks).ljust(
        tokens * CHARS_PER_TOKEN, "."
    )[: tokens * CHARS_PER_TOKEN]


class Queue:
    def __init__(self, speed: float, blocks: int) -> None:
        self._speed, self.blocks = speed, blocks
        self._cache: OrderedDict[str, None] = OrderedDict()
        self._free_at = 0.0

    def add(self, prompt: str) -> tuple[int, float]:
        """Give its cached tokens, and the seconds until it has been computed."""
        blocks = [
            prompt[at : at + _ID_CHARS] for at in range(0, len(prompt) - _BLOCK_CHARS + 1, _BLOCK_CHARS)
        ]
        cached = BLOCK_TOKENS * next(
            (at for at, id in enumerate(blocks) if id not in self._cache), len(blocks)
        )
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) > self.blocks:
            self._cache.popitem(last=False)
        now = time.monotonic()
        self._free_at = max(self._free_at, now) + (len(prompt) / CHARS_PER_TOKEN - cached) / self._speed
        return cached, self._free_at - now


class Prefill(Server):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue
        self.info = INFO | {"dp_size": 1, "max_total_num_tokens": queue.blocks * BLOCK_TOKENS}

    def serve(self, request: dict[str, Any]) -> None:
        cached, seconds = self._queue.add(request["prompt"])
        answer = json.dumps({"choices": [], "hits": cached}).encode()
        loop = asyncio.get_running_loop()
        loop.call_later(seconds, self.respond, answer)
        if "bootstrap_room" in request:
            loop.call_later(seconds, _rooms[request["bootstrap_room"]].set_result, answer)


class Decode(Server):
    def serve(self, request: dict[str, Any]) -> None:
        _rooms[request["bootstrap_room"]].add_done_callback(lambda room: self.respond(room.result()))


async def _serve(speed: int, blocks: int, decode_port: int, *prefill_ports: int) -> None:
    loop = asyncio.get_running_loop()
    for port in prefill_ports:
        await loop.create_server(partial(Prefill, Queue(speed, blocks)), "127.0.0.1", port, backlog=4096)
    await (await loop.create_server(Decode, "127.0.0.1", decode_port, backlog=4096)).serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
