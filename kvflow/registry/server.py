"""kvflow's own registry."""

from collections.abc import Iterator
from typing import Self

import msgpack

from .._util.headroom import check_headroom
from .._util.log import log
from .._util.time import deadline, timeout_or
from ..control.acceptor import Acceptor
from ..control.address import AddressLike, parse_address
from ..control.connection import Connection
from ..control.handshake import fields
from ..control.listener import Listener
from ..control.trust import is_insecure, secret_of
from ..errors import CapacityError, ClosedError, KVFlowError, ProtocolError, _code_of
from ..metrics import MetricSet, Reading, cause_of
from .backlog import Backlog
from .channel import MAX_UNPARSED_REQUEST_NBYTES, PURPOSE, Channel, channel_over
from .entries import MAX_KEY_NBYTES, MAX_VALUE_NBYTES
from .session import MAX_LEASE
from .table import Seat, Table

_DEFAULT_TIMEOUT = 30
_MAX_MEMBERS = 1 << 14


class Registry:
    """Where engines and stores find each other. It keeps nothing on disk: members restore it after a restart.

    `secret` and `insecure` are as for `Engine`.
    """

    def __init__(
        self,
        listen: AddressLike = "127.0.0.1:0",
        *,
        secret: str | bytes | None = None,
        insecure: bool = False,
    ) -> None:
        self._listen = parse_address(listen)
        secret, insecure = secret_of(secret), is_insecure(insecure)
        self._guarded = insecure or bool(secret)
        self._table = Table()
        self._backlog = Backlog()
        self._listener: Listener | None = None
        self._metric_set = metric_set = MetricSet()
        self._acceptor = Acceptor(
            secret,
            self._attend,
            insecure=insecure,
            refused=lambda error: metric_set.count("registry_connections_refused", cause_of(error)),
        )
        self._members = 0
        self._closed = False

    def __repr__(self) -> str:
        return f"<kvflow registry{f' at {self.url}' if self._listener else ''}>"

    @property
    def url(self) -> str:
        """What engines take as `registry=`. Port 0 is resolved, and the host is never a wildcard."""
        if self._listener is None:
            raise ClosedError("the registry is not running; use `async with`")
        return f"tcp://{self._listener.address}"

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self, *, timeout: float | None = None) -> Self:
        """Listen. A registry runs once."""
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
        """Free the port and drop every connection. Members keep their views. It waits for none of them."""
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
        yield "registry_members", (), [self._members]
        yield "registry_entries", (), [len(self._table)]

    async def _attend(self, connection: Connection, purpose: str, details: list[object]) -> None:
        if purpose != PURPOSE:
            raise ProtocolError("a registry listens there; give its URL as registry=")
        lease: float = fields(details, float)[0]
        if not 0 < lease <= MAX_LEASE:
            raise ProtocolError(f"a lease of {lease} s is out of range")
        if self._members >= _MAX_MEMBERS:
            raise CapacityError(f"it has {_MAX_MEMBERS:,} members, which is the most")
        check_headroom()
        whom = connection.far_end
        connection.reply(None)
        log.info("the member at %s joined the registry", whom)
        self._members += 1
        try:
            async with channel_over(connection, lease, MAX_UNPARSED_REQUEST_NBYTES) as channel:
                with self._backlog.counting(channel):
                    await self._serve(channel)
        except KVFlowError as error:
            log.info("the member at %s left the registry: %s", whom, error)
        finally:
            self._members -= 1

    async def _serve(self, channel: Channel) -> None:
        seat = Seat(lambda prefix, changes: channel.send("changes", prefix, changes))
        try:
            while True:
                verb, key, packed = fields(await channel.receive(), str, str, bytes)
                if verb == "beat":
                    channel.send("beat", "", None)
                    continue
                try:
                    self._obey(seat, channel, verb, key, packed)
                except CapacityError as error:
                    channel.send("done", _code_of(error), str(error))
                except MemoryError:
                    self._backlog.make_room()
                    channel.send("done", _code_of(CapacityError()), "it ran out of memory")
                else:
                    channel.send("done", 0, "")
        finally:
            # When it is the registry that goes, members must not hear that the others have.
            if not self._closed:
                self._table.vacate(seat)

    def _obey(self, seat: Seat, channel: Channel, verb: str, key: str, packed: bytes) -> None:
        if len(key.encode()) > MAX_KEY_NBYTES or len(packed) > MAX_VALUE_NBYTES:
            raise ProtocolError("the member sent a key or a value that is too long")
        match verb:
            case "put":
                check_headroom()
                self._table.put(seat, key, packed)
            case "delete":
                self._table.delete(seat, key)
            case "watch":
                listing = msgpack.packb(("listing", key, self._table.listing(key)))
                check_headroom()
                self._table.watch(seat, key)
                channel.send_packed(listing)
            case "unwatch":
                self._table.unwatch(seat, key)
            case "leave":
                self._table.vacate(seat)
            case _:
                raise ProtocolError(f"the member sent an unknown request, {verb!r:.40}")
