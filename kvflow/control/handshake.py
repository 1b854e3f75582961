"""The bytes of the handshake, with no I/O: its preamble, frames and proofs."""

import hmac
import secrets
import struct
from typing import Annotated, Any

import msgpack
from msgspec import Meta

from .._util.schema import Schema
from ..errors import AccessDeniedError, ProtocolError

VERSION = 2
MAX_FRAME_NBYTES = 64 << 10
PREAMBLE = struct.Struct("<6sH")
FRAME_HEADER = struct.Struct("<I")

_MAGIC = b"KVFLOW"
_NONCE_NBYTES = 32
_NONCE = Schema(
    "the other end's challenge", Annotated[bytes, Meta(min_length=_NONCE_NBYTES, max_length=_NONCE_NBYTES)]
)
_SIGNED = Schema("the other end's statement", tuple[bytes, bytes])


def preamble() -> bytes:
    return PREAMBLE.pack(_MAGIC, VERSION)


def check_preamble(received: bytes) -> None:
    magic, version = PREAMBLE.unpack(received)
    if magic != _MAGIC:
        raise ProtocolError("the other end is not kvflow")
    if version != VERSION:
        raise ProtocolError(
            f"the other end speaks protocol version {version}, and this one version {VERSION}; "
            "install the same kvflow release on both"
        )


def frame(value: object) -> bytes:
    body: bytes = msgpack.packb(value)
    return FRAME_HEADER.pack(len(body)) + body


def frame_nbytes(header: bytes) -> int:
    nbytes: int = FRAME_HEADER.unpack(header)[0]
    if nbytes > MAX_FRAME_NBYTES:
        raise ProtocolError(f"the other end sent a frame of {nbytes:,} bytes; the limit is 64 KiB")
    return nbytes


def unpack(body: bytes) -> Any:
    try:
        return msgpack.unpackb(body)
    except ValueError as error:
        raise ProtocolError("the other end sent a frame that is not msgpack") from error


class Proofs:
    """One end's half of a mutual challenge. The secret never travels, and no proof can be replayed."""

    def __init__(self, secret: bytes, *, dialing: bool) -> None:
        self.nonce = secrets.token_bytes(_NONCE_NBYTES)
        self._secret = secret
        self._dialing = dialing
        self._nonces = b""

    def challenge(self, their_nonce: object) -> None:
        theirs = _NONCE.check(their_nonce)
        self._nonces = self.nonce + theirs if self._dialing else theirs + self.nonce

    def sign(self, statement: object) -> list[bytes]:
        body = msgpack.packb(statement)
        return [body, self._digest(body, self._dialing)]

    def verify(self, signed: object) -> Any:
        body, proof = _SIGNED.check(signed)
        if not hmac.compare_digest(proof, self._digest(body, not self._dialing)):
            raise AccessDeniedError(
                "the two ends' secrets differ; give both the same secret= or KVFLOW_SECRET"
            )
        return unpack(body)

    def _digest(self, body: bytes, by_dialer: bool) -> bytes:
        return hmac.digest(self._secret, bytes([by_dialer]) + self._nonces + body, "sha256")
