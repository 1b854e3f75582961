"""Stands where the other end of a connection would, and says what the fuzzer chose."""

import asyncio
import contextlib
import socket
from unittest import mock

import msgpack

from kvflow.control import acceptor, handshake
from kvflow.control.connection import Connection
from kvflow.control.trust import Trust

from .variants import unpacked

SECRET = "a secret"
TRUST = Trust(SECRET, encrypt=False)
GREETING = bytes(32), False


class _Socket(socket.socket):
    def setsockopt(self, *_):
        pass  # A socket pair has no TCP options.

    def getpeername(self):
        return "far.invalid", 1


def opening(statement, *, dialing, wants_tls=False):
    """What an end that knows the secret says first. `fixed_nonces` lets it know the other's nonce."""
    proofs = handshake.Proofs(TRUST.secrets(), dialing=dialing, wants_tls=wants_tls)
    proofs.greeting = GREETING[0], wants_tls
    proofs.challenge(GREETING)
    return handshake.preamble() + frames([0, proofs.greeting], [0, proofs.sign(statement)])


def frames(*values):
    return b"".join(map(handshake.frame, values))


def fixed_nonces():
    return mock.patch.object(handshake, "secrets", mock.Mock(token_bytes=bytes))


@contextlib.contextmanager
def hearing(data):
    """A connection whose other end has sent `data`, and will send no more."""
    ours, theirs = socket.socketpair()
    with theirs, Connection(_Socket(fileno=ours.detach())) as connection:
        theirs.send(data, socket.MSG_DONTWAIT)
        theirs.shutdown(socket.SHUT_WR)
        yield connection


@contextlib.asynccontextmanager
async def admitted(data, encode):
    """What an acceptor hands on, for a dialer whose request is the first value. `encode` sends the others."""
    request, *rest = unpacked(data) or [None]
    with hearing(opening(request, dialing=True) + encode(*rest)) as connection:
        yield connection, *acceptor._REQUEST.check(await connection.admit(TRUST))


@contextlib.contextmanager
def answering(peer, answers):
    """Have the peer give these answers to queries in turn, and then nil."""
    answers = iter(answers)

    async def call(doing, kind, payload, timeout, name=None, decode=bytes):
        return decode(msgpack.packb(next(answers, None)))

    peer._call = call
    try:
        yield
    finally:
        del peer._call


async def turns(count=2):
    for _ in range(count):
        await asyncio.sleep(0)
