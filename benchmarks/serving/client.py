"""An HTTP client with one connection."""

import asyncio
from typing import Any, Self

import httptools


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self.answering = asyncio.Event()  # It has had the head of some answer, or has lost its connection.
        self._pieces: list[bytes] = []
        self._answer: asyncio.Future[bytes] | None = None

    @classmethod
    async def connect(cls, port: int) -> Self:
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def post(self, body: bytes) -> asyncio.Future[bytes]:
        """Gives the answer's body, or as much of it as came before the connection broke."""
        self._answer = asyncio.get_running_loop().create_future()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        self._transport.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
        return self._answer

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.answering.set()
        self.on_message_complete()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self.answering.set()

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(b"".join(self._pieces))
        self._pieces.clear()
