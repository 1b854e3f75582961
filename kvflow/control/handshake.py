"""The bytes of the handshake, with no I/O: its preamble, frames and proofs."""

import hmac
import secrets
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import msgpack
from msgspec import Meta

from .._util.schema import Schema
from ..errors import AccessDeniedError, ProtocolError

VERSION = 3
MAX_FRAME_NBYTES = 64 << 10
PREAMBLE = struct.Struct("<6sH")
FRAME_HEADER = struct.Struct("<I")
TLS_RECORD_HEADER = struct.Struct(">3xH")

_MAGIC = b"KVFLOW"
_NONCE_NBYTES = 32
_Nonce = Annotated[bytes, Meta(min_length=_NONCE_NBYTES, max_length=_NONCE_NBYTES)]
_GREETING = Schema("the other end's challenge", tuple[_Nonce, bool])
_FOR_TLS = 2  # The listener's proofs are 0, and the dialer's 1.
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
    """One end's half of a mutual challenge. The secret never travels, and no proof can be replayed.

    Each proof covers both greetings, so neither end's wish for TLS can be changed on its way. The dialer uses
    the first of its `accepted` secrets, and the listener whichever of its own that one is.
    """

    def __init__(self, accepted: Sequence[bytes], *, dialing: bool, wants_tls: bool) -> None:
        self.greeting = secrets.token_bytes(_NONCE_NBYTES), wants_tls
        self.they_want_tls = False
        self._accepted = accepted[:1] if dialing else accepted
        self._dialing = dialing
        self._greetings = b""

    @property
    def uses_tls(self) -> bool:
        return self.greeting[1] or self.they_want_tls

    def challenge(self, their_greeting: object) -> None:
        theirs = _GREETING.check(their_greeting)
        self.they_want_tls = theirs[1]
        both = (self.greeting, theirs) if self._dialing else (theirs, self.greeting)
        self._greetings = b"".join(nonce + bytes([wants_tls]) for nonce, wants_tls in both)

    def sign(self, statement: object) -> list[bytes]:
        body = msgpack.packb(statement)
        return [body, self._digest(self._accepted[0], int(self._dialing), body)]

    def verify(self, signed: object) -> Any:
        body, proof = _SIGNED.check(signed)
        for secret in self._accepted:
            if hmac.compare_digest(proof, self._digest(secret, int(not self._dialing), body)):
                self._accepted = [secret]
                return unpack(body)
        raise AccessDeniedError(
            "the two ends' secrets differ; give both the same secret=, KVFLOW_SECRET or KVFLOW_SECRET_FILE"
        )

    def tls_key(self) -> bytes:
        """The pre-shared key of this one connection. A listener has it once it has verified a statement."""
        return self._digest(self._accepted[0], _FOR_TLS, b"")

    def _digest(self, secret: bytes, use: int, body: bytes) -> bytes:
        return hmac.digest(secret, bytes([use]) + self._greetings + body, "sha256")
