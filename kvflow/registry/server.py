"""kvflow's own registry."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import msgpack

from .._util.log import log
from .._util.time import deadline, timeout_or
from ..control.acceptor import Acceptor
from ..control.address import AddressLike, parse_address
from ..control.connection import Connection
from ..control.listener import Listener
from ..control.secret import SecretLike
from ..control.stream import READ_NBYTES, MessageStream
from ..control.trust import Encrypt, Trust
from ..errors import CapacityError, ClosedError, KVFlowError, ProtocolError, _code_of
from ..metrics import MetricSet, Reading, cause_of
from .backlog import Backlog
from .entries import MAX_KEY_NBYTES, MAX_VALUE_NBYTES
from .messages import HELLO, PURPOSE, REQUEST, Request
from .table import MemberState, Table

_DEFAULT_TIMEOUT = 30
_MAX_MEMBERS = 1 << 14
_MAX_UNPARSED_NBYTES = 2 * READ_NBYTES  # The start of the longest request, and one more read.


class Registry:
    """Where engines and stores find each other. It keeps nothing on disk: members restore it after a restart.

    `secret`, `insecure` and `encrypt` are as for `Engine`. A bad option raises InvalidArgumentError. It
    serves its members from the loop that started it, so they lose contact if that is blocked for a lease.
    """

    def __init__(
        self,
        listen: AddressLike = "127.0.0.1:0",
        *,
        secret: SecretLike = None,
        insecure: bool = False,
        encrypt: Encrypt = None,
    ) -> None:
        self._listen = parse_address(listen)
        trust = Trust(secret, insecure, encrypt)
        self._guarded = trust.serves_other_hosts
        self._table = Table()
        self._members: set[MessageStream] = set()
        self._backlog = Backlog(self._members)
        self._listener: Listener | None = None
        self._metric_set = metric_set = MetricSet()
        self._acceptor = Acceptor(
            trust,
            self._serve,
            refused=lambda error: metric_set.count("registry_connections_refused", cause_of(error)),
        )
        self._closed = False

    def __repr__(self) -> str:
        return f"<kvflow registry{f' at {self.url}' if self._listener else ''}>"

    @property
    def url(self) -> str:
        """What engines take as `registry=`. Port 0 is resolved, and the host is never a wildcard.

        Raises:
            ClosedError: the registry is not started, or is closed.
        """
        if self._listener is None:
            raise ClosedError("the registry is not running; use `async with`")
        return f"tcp://{self._listener.address}"

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Listen, and give this registry. If it already listens, nothing changes.

        After a failure or a cancellation it is not listening, and may be started again.

        Raises:
            InvalidArgumentError: it cannot listen at the address, or that is beyond loopback with neither
                a secret nor `insecure`.
            DeadlineError: the host's name did not resolve within `timeout` seconds, by default 30.
            CapacityError: this process has no descriptor or thread left.
            ClosedError: the registry is closed. It runs only once.
        """
        if not (self._listener or self._closed):
            async with deadline(timeout_or(timeout, _DEFAULT_TIMEOUT), lambda: f"resolving {self._listen}"):
                listener = await Listener.open(self._listen, self._acceptor.accept, guarded=self._guarded)
            if self._listener or self._closed:
                listener.close()
            else:
                self._listener = listener
                self._metric_set.probes.append(self._readings)
                self._metric_set.open()
        if self._closed:
            raise ClosedError("the registry is closed; make a new one")
        return self

    async def close(self, *, timeout: float | None = None) -> None:
        """Free the port, and drop every connection and entry. Members keep their views, and keep retrying.

        It waits for no member, so `timeout` is never reached. Cancelling it does not stop the closing.
        """
        timeout_or(timeout)
        self._closed = True
        if self._listener:
            self._listener.close()
            self._listener = None
            self._acceptor.close()
            self._metric_set.close()
            self._metric_set.probes.clear()
        await self._acceptor.closed()
        self._table = Table()

    def _readings(self) -> Iterator[Reading]:
        yield "registry_members", (), [len(self._members)]
        yield "registry_entries", (), [len(self._table)]

    async def _serve(self, connection: Connection, purpose: str, details: object) -> None:
        if purpose != PURPOSE:
            raise ProtocolError("a registry listens there; give its URL as registry=")
        lease = HELLO.check(details).lease
        if len(self._members) >= _MAX_MEMBERS:
            raise CapacityError(f"it has {_MAX_MEMBERS:,} members, which is the most")
        whom = connection.far_end
        connection.reply({})
        log.info("the member at %s joined the registry", whom)
        log.info("the member at %s left the registry: %s", whom, await self._serve_member(connection, lease))

    async def _serve_member(self, connection: Connection, lease: float) -> KVFlowError:
        """Give the reason why the member left."""

        def send(*message: object) -> None:
            self._backlog.send(stream, msgpack.packb(message))

        def received(requests: list[Request]) -> None:
            for request in requests:
                if request.verb == "beat":
                    send("beat", "", None)
                    continue
                try:
                    self._apply(member, request, send)
                except CapacityError as error:
                    send("done", _code_of(error), str(error))
                else:
                    send("done", 0, "")

        member = MemberState(partial(send, "changes"))
        stream = MessageStream(
            connection, REQUEST, received, max_nbytes=_MAX_UNPARSED_NBYTES, max_silence=lease
        )
        self._members.add(stream)
        try:
            async with contextlib.aclosing(stream):
                return await stream.wait_closed()
        finally:
            self._members.remove(stream)
            # When the registry itself closes, members must not be told that the others have left.
            if not self._closed:
                self._table.remove(member)

    def _apply(self, member: MemberState, request: Request, send: Callable[..., None]) -> None:
        verb, key, packed = request
        if len(key.encode()) > MAX_KEY_NBYTES or len(packed) > MAX_VALUE_NBYTES:
            raise ProtocolError("the member sent a key or a value that is too long")
        match verb:
            case "put":
                self._table.put(member, key, packed)
            case "delete":
                self._table.delete(member, key)
            case "watch":
                self._table.watch(member, key)
                try:
                    send("listing", key, self._table.listing(key))
                except MemoryError:  # A listing takes up to 32 MiB.
                    self._table.unwatch(member, key)
                    raise CapacityError("it ran out of memory") from None
            case "unwatch":
                self._table.unwatch(member, key)
            case "leave":
                self._table.remove(member)
            case _:
                raise ProtocolError(f"the member sent an unknown request, {verb!r:.40}")
