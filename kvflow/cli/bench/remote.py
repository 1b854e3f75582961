"""`--peer`: commands for the target go to a listener as an engine's messages, so one port is enough.

A request is `[command, *arguments]`. Its reply is `[outcome, value]`, where the outcome is "ok", "busy" or
"error". The first request is `["hello", version]`, in every version.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import kvflow
from kvflow.cli.bench.ends import TIMEOUT
from kvflow.cli.harness.errors import MeasurementError
from kvflow.control.address import Address


async def next_message(engine: kvflow.Engine, peer: kvflow.Peer) -> tuple[kvflow.Peer, Any] | None:
    """The next message from anyone, or None once the link to `peer` has ended."""
    receiving = asyncio.ensure_future(engine.receive(timeout=TIMEOUT))
    closing = asyncio.ensure_future(peer.closed())
    try:
        await asyncio.wait([receiving, closing], return_when=asyncio.FIRST_COMPLETED)
        return receiving.result() if receiving.done() else None
    finally:
        receiving.cancel()
        closing.cancel()


class RemoteTarget:
    """Takes the commands of a `Target`, and passes them to the listener. `hello` comes first."""

    def __init__(self, address: Address, trust: dict[str, Any], wait: float, program: str = "bench") -> None:
        self._engine = kvflow.Engine(transports=["tcp"], timeout=TIMEOUT, **trust)
        self._address, self._wait = address, wait
        self._expected = f"`kvflow {program} --listen`"

    def __getattr__(self, command: str) -> Callable[..., Awaitable[object]]:
        async def forward(*arguments: object) -> object:
            return (await self._request(command, *arguments))[1]

        return forward

    async def hello(self, version: str) -> object:
        """Link, and wait until the listener is done with other peers."""
        await self._engine.start()
        self._peer = await self._engine.link(self._address, timeout=self._wait)
        deadline = time.monotonic() + self._wait
        while True:
            try:
                outcome, value = await asyncio.wait_for(self._request("hello", version), self._wait)
            except TimeoutError:
                raise MeasurementError(
                    f"{self._peer.name!r} did not answer in {self._wait:g} s; is it {self._expected}?"
                ) from None
            if outcome == "ok":
                return value
            if time.monotonic() > deadline:
                raise MeasurementError(
                    f"the listener is busy with {value!r}; try later, or give a longer --wait"
                )
            await asyncio.sleep(0.2)

    async def _request(self, *request: object) -> tuple[str, object]:
        try:
            await self._engine.send(self._peer, request)
        except kvflow.PeerLostError as error:
            raise kvflow.PeerLostError(f"the listener is gone: {error}") from error
        match await next_message(self._engine, self._peer):
            case None:
                raise kvflow.PeerLostError("the listener is gone: it ended, or stopped answering")
            case _, ["ok" | "busy" as outcome, value]:
                return outcome, value
            case _, ["error", text]:
                raise MeasurementError(f"at the listener: {text}")
        raise kvflow.ProtocolError(f"{self._peer.name!r} is not {self._expected}")
