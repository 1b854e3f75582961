"""Rank 0: it receives every rank's requests, and sends each round's outcome to all."""

import contextlib
import errno
from collections.abc import Sequence
from functools import partial

import msgpack

from .._util.time import deadline
from ..control.acceptor import Acceptor
from ..control.connection import Connection
from ..control.listener import Listener
from ..control.stream import MessageStream
from ..errors import AccessDeniedError, DeadlineError, InvalidArgumentError, PeerLostError, ProtocolError
from . import messages
from .messages import MAX_RANKS, Failure, Outcome, Request, failure, loss_of, no_memory_for
from .options import Options
from .participant import introduce
from .pending import PendingCollectives
from .rounds import Rounds

# Rank 0 waits this long for the others to close. If it closed first, a reset could discard a result.
_LINGER = 1
_ADDRESS_TAKEN = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
_DUPLICATE_CHECK_TIMEOUT = 1


class Coordinator:
    def __init__(self, options: Options, pending: PendingCollectives) -> None:
        self._options = options
        self._pending = pending
        self._rounds = Rounds(options.size)
        self._acceptor = Acceptor(options.trust, self._admit, max_pending=MAX_RANKS)
        self._listener: Listener | None = None
        self._streams: dict[int, MessageStream] = {}
        self._packer = msgpack.Packer()
        # Rank 0 learns an outcome last: its caller may block the loop, or exit, with the rest unsent.
        self._withheld: list[Outcome] = []
        self._ended = False

    async def open(self, timeout: float) -> None:
        address, guarded = self._options.address, self._options.trust.serves_other_hosts
        try:
            async with deadline(timeout, lambda: f"resolving {address}"):
                self._listener = await Listener.open(address, self._acceptor.accept, guarded=guarded)
        except InvalidArgumentError as error:
            if isinstance(error.__cause__, OSError) and error.__cause__.errno in _ADDRESS_TAKEN:
                await self._check_for_duplicate(min(timeout, _DUPLICATE_CHECK_TIMEOUT))
            raise error._during("hosting the group as rank 0") from error.__cause__

    def post(self, request: Request) -> None:
        self._received(0, (request,))

    async def close(self, timeout: float) -> None:
        self._ended = True
        if self._listener:
            self._listener.close()
            self._listener = None
        self._acceptor.close()
        streams = self._streams.values()
        for stream in streams:
            stream.send_eof()
        try:
            with contextlib.suppress(TimeoutError):
                unsent = any(stream.unsent_nbytes for stream in streams)
                async with deadline(timeout if unsent else min(timeout, _LINGER), lambda: "closing"):
                    await self._all_closed()
        finally:
            for stream in streams:
                stream.abort()
        await self._all_closed()

    async def _check_for_duplicate(self, timeout: float) -> None:
        """If another rank 0 holds the address, tell it and its ranks, and raise its refusal."""
        with contextlib.suppress(PeerLostError, AccessDeniedError, DeadlineError):
            async with deadline(timeout, lambda: "looking for another rank 0"):
                with await Connection.dial(self._options.address) as connection:
                    await introduce(connection, self._options)

    async def _all_closed(self) -> None:
        await self._acceptor.closed()
        for stream in self._streams.values():
            await stream.wait_closed()

    async def _admit(self, connection: Connection, purpose: str, details: object) -> None:
        if purpose != messages.PURPOSE:
            raise ProtocolError("this address belongs to a kvflow group")
        hello = messages.HELLO.check(details)
        rank = hello.rank
        if self._ended:
            # The dialer tries again: it may belong to the next group at this address.
            raise PeerLostError("the group there has ended")
        if mismatch := self._mismatch(rank, hello.size):
            # Until all have joined, nobody can tell which of the two is right.
            if len(self._streams) + 1 < self._options.size:
                self._end(failure(InvalidArgumentError, mismatch, rank))
            raise InvalidArgumentError(mismatch)
        connection.reply({})
        self._streams[rank] = MessageStream(
            connection,
            messages.REQUEST,
            partial(self._received, rank),
            max_nbytes=messages.MAX_MESSAGE_NBYTES,
            lost=lambda reason: self._end(loss_of(rank, reason)),
            drained=self._release_if_sent,
        )

    def _mismatch(self, rank: int, size: int) -> str | None:
        if size != self._options.size:
            return f"rank {rank} has size={size}, but rank 0 has size={self._options.size}"
        if not 0 <= rank < size:
            raise ProtocolError(f"a group of {size} has no rank {rank}")
        if rank == 0 or rank in self._streams:
            return f"rank {rank} is a duplicate: it joined twice; give each member a rank of its own"
        return None

    def _received(self, rank: int, requests: Sequence[Request]) -> None:
        if self._ended:
            return
        for number, verb, root, packed in requests:
            if verb in (messages.TIMED_OUT, messages.CANCELLED):
                self._rounds.abandon(number)
                # After this turn's other reads, so that a rank whose request has come is not named as late.
                self._pending.loop.call_soon(self._fail, rank, number, verb)
                continue
            try:
                self._rounds.arrive(rank, number, verb, root, packed)
            except InvalidArgumentError as error:
                return self._end(failure(InvalidArgumentError, str(error), rank))
        for outcome in self._rounds.completed():
            self._publish(outcome)

    def _fail(self, gave_up: int, number: int, how: str) -> None:
        if not self._ended and (outcome := self._rounds.fail(number, gave_up, how)):
            self._publish(outcome)
        if gave_up == 0:
            self._release()

    def _end(self, failed: Failure) -> None:
        if not self._ended:
            # Rounds that have completed still succeed.
            for outcome in [*self._rounds.completed(), Outcome(messages.EVERY_ROUND, failed)]:
                self._publish(outcome)
            self._ended = True
            self._release()

    def _publish(self, outcome: Outcome) -> None:
        try:
            packed = self._packer.pack(outcome)
        except MemoryError:
            outcome = no_memory_for(outcome.number)
            packed = self._packer.pack(outcome)
        for stream in self._streams.values():
            stream.send(packed)
        self._withheld.append(outcome)
        self._release_if_sent()

    def _release_if_sent(self) -> None:
        for stream in self._streams.values():
            if stream.unsent_nbytes:
                return
        self._release()

    def _release(self) -> None:
        for number, result in self._withheld:
            self._pending.settle(number, result)
        self._withheld.clear()
