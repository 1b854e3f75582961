"""One connection to a fake worker."""

import asyncio
import json
from typing import Any

import httptools

# It answers every route that a proxy may ask about a worker.
INFO = {"data": [{"id": "m"}], "model_path": "m", "served_model_name": "m", "is_generation": True}


class Server(asyncio.Protocol):
    info = INFO

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._body = b""

    def serve(self, request: dict[str, Any]) -> None:
        raise NotImplementedError

    def respond(self, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
        self.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))

    def connection_made(self, transport: Any) -> None:
        self.write = transport.write

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if body:
            self.serve(json.loads(body))
        else:
            self.respond(json.dumps(self.info).encode())
