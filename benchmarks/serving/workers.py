"""`python -m benchmarks.serving.workers PREFILL_PORT DECODE_PORT`: workers that compute nothing.

As in an engine, each step gives every open stream one event, in a write of its own. A request's `user` says
"STREAMS PAUSE": no step is made until that many streams are open, and steps are that many seconds apart.
"""

import asyncio
import json
import sys
from typing import Any

import uvloop

from benchmarks.serving.server import Server

_HANDOFF = {"do_remote_prefill": True, "do_remote_decode": False, "kvflow_tickets": [f"kvflow:{'0' * 60}"]}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_EVENT = (
    b'data: {"id":"%b","object":"text_completion","created":1700000000,"model":"m",'
    b'"choices":[{"index":0,"text":" %d","logprobs":null,"finish_reason":null}]}\n\n'
)
_DONE = b"data: [DONE]\n\n"


def whole_answer(mark: bytes) -> bytes:
    return (_EVENT % (mark, 0)).removeprefix(b"data: ").strip()


def streamed_answer(mark: bytes, events: int) -> bytes:
    return b"".join(_EVENT % (mark, number) for number in range(events)) + _DONE


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Worker(Server):
    """One connection to a prefill worker or, given a batch, to a decode worker."""

    def __init__(self, batch: "list[Worker] | None") -> None:
        super().__init__()
        self._batch = batch

    def serve(self, request: dict[str, Any]) -> None:
        self._mark = request["prompt"].partition(" ")[0].encode()
        if self._batch is None:
            self.respond(json.dumps({"choices": [], "kv_transfer_params": _HANDOFF}).encode())
        elif "bootstrap_room" not in request and request.get("kv_transfer_params") != _HANDOFF:
            self.respond(b'{"error": "there was no hand-off"}')
        elif request.get("stream"):
            self.write(_STREAM_HEAD + _chunk(_EVENT % (self._mark, 0)))
            self._batch.append(self)
            streams, pause = request["user"].split()
            if len(self._batch) == int(streams):
                _step(self._batch.copy(), 1, request["max_tokens"], float(pause))
                self._batch.clear()
        else:
            self.respond(whole_answer(self._mark))


def _step(batch: list[Worker], number: int, events: int, pause: float) -> None:
    for stream in batch:
        stream.write(
            _chunk(_EVENT % (stream._mark, number)) if number < events else _chunk(_DONE) + _chunk(b"")
        )
    if number < events:
        asyncio.get_running_loop().call_later(pause, _step, batch, number + 1, events, pause)


async def _serve(prefill_port: int, decode_port: int) -> None:
    loop, batch = asyncio.get_running_loop(), list[Worker]()
    await loop.create_server(lambda: Worker(None), "127.0.0.1", prefill_port, backlog=4096)
    decode = await loop.create_server(lambda: Worker(batch), "127.0.0.1", decode_port, backlog=4096)
    await decode.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
