"""A TCP connection during its handshake."""

import asyncio
import contextlib
import errno
import os
import socket
import weakref
from typing import Any, Self

from .._native import Tls
from .._util.schema import Schema
from ..errors import (
    AccessDeniedError,
    CapacityError,
    InvalidArgumentError,
    KVFlowError,
    PeerLostError,
    _code_of,
    _error_for,
)
from . import handshake
from .address import Address, resolve
from .interfaces import is_local
from .trust import Trust
from .users import remote_owner

OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
REACH_ADVICE = "it must listen on, and be known by, an address that this host can reach"
LOOPBACK_ADVICE = f"this address is loopback, so if the other end runs on another host, {REACH_ADVICE}"

_FRAME = Schema("the other end's frame", tuple[int, Any])  # An error's code and text, or 0 and a value.
_FLIGHT = Schema("the other end's part of the TLS handshake", bytes)
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked child that kept them would hold its parent's port, and keep peers from seeing the parent die.
    for sock in _sockets:
        if (fd := sock.detach()) >= 0:
            os.close(fd)


os.register_at_fork(after_in_child=_close_inherited)


def adopt(sock: socket.socket) -> socket.socket:
    """Make a socket non-blocking, and have it closed in forked children."""
    sock.setblocking(False)
    _sockets.add(sock)
    return sock


def out_of_resources(error: OSError) -> CapacityError:
    return CapacityError(f"cannot open a socket: {error.strerror}; see `ulimit -n`")


class Connection:
    """Reads exactly what it needs, so that the socket and its `tls` can be handed on after any frame."""

    def __init__(self, sock: socket.socket, tls: Tls | None = None) -> None:
        self.tls = tls
        self._opened = b""  # The rest of the last TLS record. No record holds parts of two frames.
        self._socket = adopt(sock)
        self._proofs: handshake.Proofs | None = None

    @classmethod
    async def dial(cls, address: Address) -> Self:
        """Try each of the address's hosts once. Raises PeerLostError if none answers."""
        try:
            *others, last = await resolve(address)
            for family, where in others:
                with contextlib.suppress(OSError):
                    return await cls._connect(family, where)
            return await cls._connect(*last)
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise out_of_resources(error) from error
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise PeerLostError(f"cannot connect: {reason}{_advice(address, error)}") from error

    @classmethod
    async def _connect(cls, family: int, where: Any) -> Self:
        connection = cls(socket.socket(family, socket.SOCK_STREAM))
        sock = connection._socket
        try:
            # Not `sock_connect`: uvloop's starts resolver threads even for a numeric address.
            if (code := sock.connect_ex(where)) == errno.EINPROGRESS:
                await connection._until_ready(writing=True)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            # When nothing listens on a local port, the kernel may connect a socket to itself there.
            if code or sock.getsockname() == sock.getpeername():
                raise OSError(code or errno.ECONNREFUSED, "connecting")
        except BaseException:
            connection.close()
            raise
        return connection

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def far_end(self) -> Address:
        """The numeric address that was reached."""
        try:
            return Address.of(self._socket.getpeername())
        except OSError as error:
            raise _broken() from error

    @property
    def far_end_wants_tls(self) -> bool:
        return bool(self._proofs and self._proofs.they_want_tls)

    def close(self) -> None:
        self._socket.close()

    def detach(self) -> Self:
        """Move the socket to a new owner. Closing this object then does nothing."""
        return type(self)(socket.socket(fileno=self._socket.detach()), self.tls)

    def take_socket(self) -> socket.socket:
        """The same, for an owner that needs the socket itself."""
        return self.detach()._socket

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def introduce(self, trust: Trust, request: object) -> Any:
        """As the dialer, prove the secret first. Gives the reply of a listener that has proved it too.

        `request` is `[purpose, details]`. The details and the reply are maps with text keys. Each end ignores
        the names that it does not know, so that a later release can add some.
        """
        proofs = self._proofs = await self._greet(trust, dialing=True)
        try:
            # Only now has the listener accepted the connection, which gives its end an owner.
            if not trust.serves_other_hosts:
                self._check_user(other_hosts=True)
            if proofs.uses_tls:
                await self._start_tls(proofs, None)
        except (AccessDeniedError, InvalidArgumentError) as error:
            self.refuse(error)  # For the listener's log.
            raise
        self.send(proofs.sign(request))
        return proofs.verify(await self.receive())

    async def admit(self, trust: Trust) -> Any:
        """As the listener, give the request of a dialer that has proved the secret. `reply` must follow."""
        proofs = self._proofs = await self._greet(trust, dialing=False)
        statement = proofs.verify(await self.receive())
        if not trust.serves_other_hosts:
            self._check_user(other_hosts=False)
        if not proofs.uses_tls:
            return statement
        await self._start_tls(proofs, _FLIGHT.check(statement))
        return proofs.verify(await self.receive())

    def reply(self, value: object) -> None:
        assert self._proofs is not None
        self.send(self._proofs.sign(value))

    def send(self, value: object) -> None:
        self._write(handshake.frame([0, value]))

    def refuse(self, error: KVFlowError) -> None:
        """Make the other end's next `receive` raise `error`."""
        with contextlib.suppress(PeerLostError):
            self._write(handshake.frame([_code_of(error), str(error)]))

    async def receive(self) -> Any:
        nbytes = handshake.frame_nbytes(await self._read(handshake.FRAME_HEADER.size))
        code, value = _FRAME.unpack(await self._read(nbytes))
        if code:
            raise _error_for(code, str(value)[:1000])
        return value

    async def _greet(self, trust: Trust, *, dialing: bool) -> handshake.Proofs:
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            wants_tls = trust.encrypt == "always" or (trust.encrypt == "on" and self._leaves_host())
        except OSError as error:
            raise _broken() from error
        proofs = handshake.Proofs(trust.secrets(), dialing=dialing, wants_tls=wants_tls)
        self._write(handshake.preamble() + handshake.frame([0, proofs.greeting]))
        handshake.check_preamble(await self._read(handshake.PREAMBLE.size))
        proofs.challenge(await self.receive())
        return proofs

    def _leaves_host(self) -> bool:
        far = self.far_end
        return not far.loopback and far.host != Address.of(self._socket.getsockname()).host

    async def _start_tls(self, proofs: handshake.Proofs, client_hello: bytes | None) -> None:
        """Each flight travels as a signed statement, so a stranger's bytes never reach OpenSSL."""
        tls = Tls(proofs.tls_key(), client_hello is None)
        flight, over = tls.shake_hands(client_hello or b"")
        while not over:
            self.send(proofs.sign(flight))
            flight, over = tls.shake_hands(_FLIGHT.check(proofs.verify(await self.receive())))
        if flight:
            self.send(proofs.sign(flight))
        self.tls = tls

    def _check_user(self, *, other_hosts: bool) -> None:
        """With no secret, both ends must be one OS user. `other_hosts` also passes an end on another host."""
        far = self.far_end
        try:
            if other_hosts and not (far.loopback or is_local(far.host)):
                return
            owner = remote_owner(self._socket.getsockname(), self._socket.getpeername())
            if owner and owner.is_this_user():
                return
        except OSError as error:
            if error.errno in OUT_OF_RESOURCES:
                raise out_of_resources(error) from error
            owner = None
        if owner is None:
            raise PeerLostError(
                "the connection closed during the handshake, or the kernel does not say which OS user is at "
                "its other end; with a secret, that is not asked"
            )
        uid = owner.uid
        raise AccessDeniedError(
            f"with no secret, both ends must be one OS user, and these are uid {os.geteuid()} and uid {uid}"
            f"{' (any that is not mapped here)' if uid == os.geteuid() else ''}; "
            "give both the same secret= or KVFLOW_SECRET"
        )

    def _write(self, data: bytes) -> None:
        # The ends take turns with small frames, so the socket's buffer always has room.
        try:
            self._socket.sendall(self.tls.seal(data) if self.tls else data, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise _broken() from error

    async def _read(self, nbytes: int) -> bytes:
        if not self.tls:
            return await self._read_socket(nbytes)
        while len(self._opened) < nbytes:
            header = await self._read_socket(handshake.TLS_RECORD_HEADER.size)
            body = await self._read_socket(*handshake.TLS_RECORD_HEADER.unpack(header))
            self._opened += self.tls.open(header + body)
        data, self._opened = self._opened[:nbytes], self._opened[nbytes:]
        return data

    async def _read_socket(self, nbytes: int) -> bytes:
        data = bytearray()
        while len(data) < nbytes:
            try:
                chunk = self._socket.recv(nbytes - len(data))
            except BlockingIOError:
                await self._until_ready(writing=False)
                continue
            except OSError as error:
                raise _broken() from error
            if not chunk:
                raise _broken()
            data += chunk
        return bytes(data)

    async def _until_ready(self, *, writing: bool) -> None:
        loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), self.fileno()
        (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(fd)


def _advice(address: Address, error: OSError) -> str:
    if error.errno == errno.ECONNREFUSED:
        here = address.loopback or address.wildcard
        return f" ({LOOPBACK_ADVICE if here else 'it is not running, or it listens only on its loopback'})"
    if error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH):
        return f" (it is down, or {REACH_ADVICE})"
    return ""


def _broken() -> PeerLostError:
    return PeerLostError("the connection closed during the handshake")
