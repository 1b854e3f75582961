"""How the two ends talk: by an engine's messages, so the listener's one port carries cues and blocks alike.

A request is `[name, *arguments]`, for a method of `listener.Session`. Its reply is `[outcome, value]`, where
the outcome is "ok", "busy" or "error". A conversation opens with `["hello", version]`, in every version.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypedDict

import kvflow
from kvflow.cli.bench.errors import BenchError

# Seconds for one step. It is long, for slow networks: an end that is gone is noticed by its link.
PATIENCE = 600


class Trust(TypedDict):
    secret: str | None
    insecure: bool


async def next_message(engine: kvflow.Engine, peer: kvflow.Peer) -> tuple[kvflow.Peer, Any] | None:
    """The next message from anyone, or None once the link to `peer` has ended."""
    receiving = asyncio.ensure_future(engine.receive(timeout=PATIENCE))
    closing = asyncio.ensure_future(peer.closed())
    try:
        await asyncio.wait([receiving, closing], return_when=asyncio.FIRST_COMPLETED)
        return receiving.result() if receiving.done() else None
    finally:
        receiving.cancel()
        closing.cancel()


class Remote:
    """The listener, as the end that measures sees it."""

    def __init__(self, engine: kvflow.Engine, peer: kvflow.Peer) -> None:
        self._engine, self._peer = engine, peer

    async def greet(self, wait: float) -> Any:
        """Wait for this end's turn, and give the description of the listener's machine."""
        deadline = time.monotonic() + wait
        while True:
            await self._engine.send(self._peer, ["hello", kvflow.__version__])
            try:
                outcome, value = await asyncio.wait_for(self._reply(), wait)
            except TimeoutError:
                raise BenchError(
                    f"{self._peer.name!r} did not answer in {wait:g} s; is it `kvflow bench --listen`?"
                ) from None
            if outcome == "ok":
                return value
            if time.monotonic() > deadline:
                raise BenchError(f"the listener is busy with {value!r}; try later, or give a longer --wait")
            await asyncio.sleep(0.2)

    async def call(self, *request: object, meanwhile: Callable[[], object] | None = None) -> Any:
        try:
            await self._engine.send(self._peer, request)
        except kvflow.PeerLostError as error:
            raise kvflow.PeerLostError(f"the listener is gone: {error}") from error
        if meanwhile:
            meanwhile()
        return (await self._reply())[1]

    async def _reply(self) -> tuple[str, Any]:
        match await next_message(self._engine, self._peer):
            case None:
                raise kvflow.PeerLostError("the listener is gone: it ended, or fell silent")
            case _, ["ok" | "busy" as outcome, value]:
                return outcome, value
            case _, ["error", text]:
                raise BenchError(f"at the listener: {text}")
        raise kvflow.ProtocolError(f"{self._peer.name!r} is not `kvflow bench --listen`")
