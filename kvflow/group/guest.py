"""The part of every rank but 0: one connection to the host."""

import msgpack

from .._util.time import deadline
from ..control.attempts import Attempts
from ..control.connection import Connection
from ..errors import PeerLostError, ProtocolError
from .calls import Calls
from .messages import PURPOSE, Message, failure
from .options import Options
from .wire import Wire


class Guest:
    def __init__(self, options: Options, calls: Calls) -> None:
        self._options = options
        self._calls = calls
        self._wire: Wire | None = None
        self._packer = msgpack.Packer()

    async def open(self, timeout: float) -> None:
        """Dial until rank 0 is up."""
        attempts = Attempts(f"joining rank 0 at {self._options.address}")
        async with deadline(timeout, attempts.describe):
            await attempts.repeat(self._dial)

    def post(self, message: Message) -> None:
        assert self._wire is not None
        self._wire.send(self._packer.pack(message))

    async def close(self, timeout: float) -> None:
        """It never waits for rank 0: a call that has returned owes it nothing."""
        if self._wire:
            self._wire.abort()
            await self._wire.closed.wait()

    async def _dial(self) -> None:
        options = self._options
        with await Connection.dial(options.address) as connection:
            request = [PURPOSE, [options.rank, options.size]]
            await connection.introduce(options.secret, request, insecure=options.insecure)
            self._wire = Wire(connection, self._received, self._lost)

    def _received(self, outcomes: list[object]) -> None:
        for outcome in outcomes:
            match outcome:
                case (int(number), bytes(result)):
                    self._calls.settle(number, result)
                case (int(number), (int(code), str(text), int(culprit))):
                    self._calls.settle(number, (code, text, culprit))
                case _:
                    raise ProtocolError("an outcome is malformed")

    def _lost(self, fate: str) -> None:
        self._calls.end(failure(PeerLostError, f"rank 0 {fate}", 0))
