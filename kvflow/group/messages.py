"""What ranks tell each other, and how large it may be.

A rank sends rank 0 a `Request` for each call, and another if it gives up. Rank 0 sends every rank one
`Outcome` for each round. A rank's nth call belongs to round n.
"""

from typing import Any, NamedTuple

import msgpack
from msgspec import Struct

from .._util.schema import Schema
from ..engine.mailbox import pack_message
from ..errors import (
    CapacityError,
    InvalidArgumentError,
    KVFlowError,
    PeerLostError,
    ProtocolError,
    _code_of,
    _error_for,
)

PURPOSE = "group"  # Tells a rank from an engine in the handshake.

START, BARRIER, ALL_GATHER, BROADCAST = "start", "barrier", "all_gather", "broadcast"
TIMED_OUT, CANCELLED = "timed out", "was cancelled"

EVERY_ROUND = -1  # The round of a failure that ends the group.
NOTHING: bytes = msgpack.packb(None)

MAX_RANKS = 1024
MAX_MESSAGE_NBYTES = 40 << 20  # Above the largest gather: 32 ranks of 1 MiB.
_MAX_FAN_OUT_NBYTES = 1 << 30

Failure = tuple[int, str, int | None]  # An error's code and text, and the rank at fault.
_HOW_LOST = {
    PeerLostError: "has died or left the group",
    ProtocolError: "sent a malformed message",
    CapacityError: "was cut off by a rank that ran out of memory",
}


class Hello(Struct):
    """A rank's statement in the handshake. Rank 0's reply has no fields yet."""

    rank: int
    size: int


class Request(NamedTuple):
    number: int  # The round.
    verb: str  # A collective, or a way to give up.
    root: int = 0
    packed: bytes = NOTHING


class Outcome(NamedTuple):
    number: int
    result: bytes | Failure


HELLO = Schema("the rank's hello", Hello)
REQUEST = Schema("the rank's request", Request)
OUTCOME = Schema("the round's outcome", Outcome)


def failure(kind: type[KVFlowError], text: str, rank: int | None) -> Failure:
    return _code_of(kind()), text, rank


def loss_of(rank: int, reason: KVFlowError) -> Failure:
    """`reason` is why the stream to `rank` ended."""
    return failure(PeerLostError, f"rank {rank} {_HOW_LOST[type(reason)]} ({reason})", rank)


def no_memory_for(number: int) -> Outcome:
    return Outcome(number, failure(CapacityError, "rank 0 has no memory for the result", 0))


def error_from(failed: Failure, doing: str) -> KVFlowError:
    code, text, rank = failed
    error = _error_for(code, f"{doing}: {text}")
    error.peer = None if rank is None else f"rank {rank}"
    return error


def pack_gathered(value: object, size: int) -> bytes:
    """Pack one rank's value for a gather. The limit falls with `size`, since all values go to all ranks."""
    packed, most = pack_message(value), _MAX_FAN_OUT_NBYTES // (size * size)
    if len(packed) > most:
        raise InvalidArgumentError(
            f"all_gather among {size} ranks takes at most {most:,} bytes from each, not {len(packed):,}"
        )
    return packed


def unpack_result(packed: bytes) -> Any:
    try:
        return msgpack.unpackb(packed, strict_map_key=False)
    except (TypeError, ValueError) as error:
        raise ProtocolError("a rank sent a value that is not msgpack") from error
