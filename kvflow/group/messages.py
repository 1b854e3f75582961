"""What ranks tell each other, and how large it may be.

A rank sends rank 0 `[round, verb, root, packed value]`, where the verb is a collective or a way to give
up. Rank 0 sends every rank one `Outcome` for each round. A rank's nth call belongs to round n.
"""

from typing import Any

import msgpack

from ..engine.mailbox import pack_message
from ..errors import CapacityError, InvalidArgumentError, KVFlowError, ProtocolError, _code_of, _error_for

PURPOSE = "group"  # Tells a rank from an engine in the handshake.

START, BARRIER, ALL_GATHER, BROADCAST = "start", "barrier", "all_gather", "broadcast"
TIMED_OUT, CANCELLED = "timed out", "was cancelled"

EVERY_ROUND = -1  # The round of a failure that ends the group.
NOTHING: bytes = msgpack.packb(None)

MAX_RANKS = 1024
MAX_MESSAGE_NBYTES = 40 << 20  # Above the largest gather: 32 ranks of 1 MiB.
_MAX_FAN_OUT_NBYTES = 1 << 30

Message = tuple[int, str, int, bytes]
Failure = tuple[int, str, int | None]  # An error's code and text, and the rank at fault.
Outcome = tuple[int, bytes | Failure]  # A round, and its packed result or its failure.


def failure(kind: type[KVFlowError], text: str, rank: int | None) -> Failure:
    return _code_of(kind()), text, rank


def no_memory_for(number: int) -> Outcome:
    return number, failure(CapacityError, "rank 0 has no memory for the result", 0)


def error_from(failed: Failure, doing: str) -> KVFlowError:
    code, text, rank = failed
    error = _error_for(code, f"{doing}: {text}")
    error.peer = None if rank is None else f"rank {rank}"
    return error


def pack_share(value: object, size: int) -> bytes:
    """Pack one rank's part of a gather, in which rank 0 sends every part to every rank."""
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
