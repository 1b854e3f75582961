"""Rank 0's part: it hears every rank's calls and tells each the outcome."""

import contextlib
import errno
from collections.abc import Sequence
from functools import partial

import msgpack

from .._util.time import deadline
from ..control.acceptor import Acceptor
from ..control.connection import Connection
from ..control.handshake import fields
from ..control.listener import Listener
from ..errors import (
    AccessDeniedError,
    DeadlineError,
    InvalidArgumentError,
    KVFlowError,
    PeerLostError,
    ProtocolError,
)
from .calls import Calls
from .messages import (
    CANCELLED,
    EVERY_ROUND,
    MAX_RANKS,
    PURPOSE,
    TIMED_OUT,
    Message,
    Outcome,
    failure,
    no_memory_for,
)
from .options import Options
from .rounds import Rounds
from .wire import Wire

# Closing first could reset a connection, and lose a result that is still in the kernel.
_LINGER = 1
_NOT_OURS = (errno.EADDRINUSE, errno.EADDRNOTAVAIL)
_TWIN_WAIT = 1


class Host:
    def __init__(self, options: Options, calls: Calls) -> None:
        self._options = options
        self._calls = calls
        self._rounds = Rounds(options.size)
        self._acceptor = Acceptor(options.secret, self._seat, insecure=options.insecure, room=MAX_RANKS)
        self._listener: Listener | None = None
        self._wires: dict[int, Wire] = {}
        self._packer = msgpack.Packer()
        # Rank 0 learns an outcome last: its caller may block the loop, or exit, with the rest unsent.
        self._withheld: list[Outcome] = []
        self._ended = False

    async def open(self, timeout: float) -> None:
        address, guarded = self._options.address, bool(self._options.secret) or self._options.insecure
        try:
            async with deadline(timeout, lambda: f"resolving {address}"):
                self._listener = await Listener.open(address, self._acceptor.accept, guarded=guarded)
        except InvalidArgumentError as error:
            if isinstance(error.__cause__, OSError) and error.__cause__.errno in _NOT_OURS:
                await self._check_for_twin(min(timeout, _TWIN_WAIT))
            raise error._during("hosting the group as rank 0") from error.__cause__

    def post(self, message: Message) -> None:
        self._received(0, (message,))

    async def close(self, timeout: float) -> None:
        self._ended = True
        if self._listener:
            self._listener.close()
            self._listener = None
        self._acceptor.close()
        wires = self._wires.values()
        for wire in wires:
            wire.finish()
        try:
            with contextlib.suppress(TimeoutError):
                unsent = any(wire.congested for wire in wires)
                async with deadline(timeout if unsent else min(timeout, _LINGER), lambda: "closing"):
                    await self._all_closed()
        finally:
            for wire in wires:
                wire.abort()
        await self._all_closed()

    async def _check_for_twin(self, timeout: float) -> None:
        """If another rank 0 holds the address, tell it and its ranks, and raise its refusal."""
        options = self._options
        with contextlib.suppress(PeerLostError, AccessDeniedError, DeadlineError):
            async with deadline(timeout, lambda: "looking for another rank 0"):
                with await Connection.dial(options.address) as connection:
                    request = [PURPOSE, [0, options.size]]
                    await connection.introduce(options.secret, request, insecure=options.insecure)

    async def _all_closed(self) -> None:
        await self._acceptor.closed()
        for wire in self._wires.values():
            await wire.closed.wait()

    async def _seat(self, connection: Connection, purpose: str, details: list[object]) -> None:
        if purpose != PURPOSE:
            raise ProtocolError("this address belongs to a kvflow group")
        rank, size = fields(details, int, int)
        if self._ended:
            # The dialer tries again: it may belong to the next group at this address.
            raise PeerLostError("the group there has ended")
        if mistake := self._mistake(rank, size):
            # Until all have joined, nobody can tell which of the two is right.
            if len(self._wires) + 1 < self._options.size:
                self._end(InvalidArgumentError, mistake, rank)
            raise InvalidArgumentError(mistake)
        connection.reply(None)
        self._wires[rank] = Wire(
            connection, partial(self._received, rank), partial(self._lost, rank), self._release_if_sent
        )

    def _mistake(self, rank: int, size: int) -> str | None:
        if size != self._options.size:
            return f"rank {rank} has size={size}, but rank 0 has size={self._options.size}"
        if not 0 <= rank < size:
            raise ProtocolError(f"a group of {size} has no rank {rank}")
        if rank == 0 or rank in self._wires:
            return f"rank {rank} is a duplicate: it joined twice; give each member a rank of its own"
        return None

    def _received(self, rank: int, messages: Sequence[object]) -> None:
        if self._ended:
            return
        for message in messages:
            match message:
                case (int(number), str(how), _, _) if how in (TIMED_OUT, CANCELLED):
                    self._rounds.abandon(number)
                    # After this turn's other reads, so that no rank is blamed for a call that is here.
                    self._calls.loop.call_soon(self._fail, rank, number, how)
                case (int(number), str(collective), int(root), bytes(value)):
                    try:
                        self._rounds.arrive(rank, number, collective, root, value)
                    except InvalidArgumentError as error:
                        return self._end(InvalidArgumentError, str(error), rank)
                case _:
                    raise ProtocolError("a call is malformed")
        for outcome in self._rounds.completed():
            self._publish(outcome)

    def _fail(self, quitter: int, number: int, how: str) -> None:
        if not self._ended and (outcome := self._rounds.fail(number, quitter, how)):
            self._publish(outcome)
        if quitter == 0:
            self._release()

    def _lost(self, rank: int, fate: str) -> None:
        self._end(PeerLostError, f"rank {rank} {fate}", rank)

    def _end(self, kind: type[KVFlowError], text: str, culprit: int) -> None:
        if not self._ended:
            # What has completed is still owed to the ranks that wait for it.
            for outcome in [*self._rounds.completed(), (EVERY_ROUND, failure(kind, text, culprit))]:
                self._publish(outcome)
            self._ended = True
            self._release()

    def _publish(self, outcome: Outcome) -> None:
        try:
            packed = self._packer.pack(outcome)
        except MemoryError:
            outcome = no_memory_for(outcome[0])
            packed = self._packer.pack(outcome)
        for wire in self._wires.values():
            wire.send(packed)
        self._withheld.append(outcome)
        self._release_if_sent()

    def _release_if_sent(self) -> None:
        for wire in self._wires.values():
            if wire.congested:
                return
        self._release()

    def _release(self) -> None:
        for number, result in self._withheld:
            self._calls.settle(number, result)
        self._withheld.clear()
