"""Every rank but 0: it has one connection, to the coordinator."""

import msgpack

from .._util.time import deadline
from ..control.attempts import Attempts
from ..control.connection import Connection
from ..control.stream import MessageStream
from .messages import MAX_MESSAGE_NBYTES, OUTCOME, PURPOSE, Outcome, Request, loss_of
from .options import Options
from .pending import PendingCollectives


class Participant:
    def __init__(self, options: Options, pending: PendingCollectives) -> None:
        self._options = options
        self._pending = pending
        self._stream: MessageStream | None = None
        self._packer = msgpack.Packer()

    async def open(self, timeout: float) -> None:
        """Dial until rank 0 is up."""
        attempts = Attempts(f"joining rank 0 at {self._options.address}")
        async with deadline(timeout, attempts.describe):
            await attempts.repeat(self._dial)

    def post(self, request: Request) -> None:
        assert self._stream is not None
        self._stream.send(self._packer.pack(request))

    async def close(self, timeout: float) -> None:
        """It does not wait for rank 0, which already has the request of every call that has returned."""
        if self._stream:
            await self._stream.aclose()

    async def _dial(self) -> None:
        with await Connection.dial(self._options.address) as connection:
            await introduce(connection, self._options)
            self._start_stream(connection)

    def _start_stream(self, connection: Connection) -> None:
        self._stream = MessageStream(
            connection,
            OUTCOME,
            self._received,
            max_nbytes=MAX_MESSAGE_NBYTES,
            lost=lambda reason: self._pending.end(loss_of(0, reason)),
        )

    def _received(self, outcomes: list[Outcome]) -> None:
        for number, result in outcomes:
            self._pending.settle(number, result)


async def introduce(connection: Connection, options: Options) -> None:
    hello = {"rank": options.rank, "size": options.size}
    await connection.introduce(options.trust, [PURPOSE, hello])
