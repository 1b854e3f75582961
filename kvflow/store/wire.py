"""The calls on a node, as bytes. `_native/store/` is the other end, and docs/protocol.md lists them."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy
from numpy.typing import NDArray

from ..errors import ProtocolError

Array = NDArray[Any]

GRANULE = 256
KEY = numpy.dtype("V16")
SPAN = numpy.dtype(("<u8", 2))
TOP_RANK = 2**31 - 1
# In place of a size.
MISSING, LATER = -1, -2
# What a write gives for a key.
STORED, EXISTS, FULL, FAILED = range(4)

_LENGTH = struct.Struct("<I")


class Verb(IntEnum):
    LOOK_UP = 0
    READ = 1
    WRITE = 2
    REMOVE = 3
    FLUSH = 4
    COMMIT = 5
    DESCRIBE = 6
    LEASED = 7
    LABELS = 8
    SCAN = 9
    LIST = 10
    KNOWN = 11
    UNHEARD = 12
    APPLY = 13
    CLEAR = 14
    SUPERSEDE = 15
    SET_STATE = 16


# The numbers that each call begins with. Its arrays follow.
_NUMBERS = {
    verb: struct.Struct("<B" + codes)
    for verb, codes in zip(
        Verb,
        ["B", "BddQ", "BddQQ", "Q", "", "Q", "Q", "d", "IQ", "IB", "", "", "", "dQ", "Id", "", "BBdQ"],
        strict=True,
    )
}


def request(verb: Verb, numbers: tuple[float, ...] = (), *arrays: Array | bytes) -> bytes:
    """All of a call but the name of its node."""
    return _NUMBERS[verb].pack(verb, *numbers) + joined(arrays)


def joined(fields: Iterable[Array | bytes]) -> bytes:
    """Each field after its length."""
    parts: list[bytes] = []
    for field in fields:
        data = field if isinstance(field, bytes) else field.tobytes()
        parts += _LENGTH.pack(len(data)), data
    return b"".join(parts)


def split(data: bytes, start: int = 0) -> list[bytes]:
    """The reverse of `joined`."""
    fields = []
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise malformed("it is cut short")
        fields.append(data[start + 4 : end])
        start = end
    return fields


def parse(answer: bytes, *dtypes: Any, start: int = 0) -> list[Any]:
    """An answer's fields: each an array of that dtype, or bytes."""
    try:
        fields = zip(split(answer, start), dtypes, strict=True)
        return [field if dtype is bytes else numpy.frombuffer(field, dtype) for field, dtype in fields]
    except ValueError as error:
        raise malformed(str(error)) from None


def check_lengths(count: int, *arrays: Any) -> None:
    for array in arrays:
        if len(array) != count:
            raise malformed(f"it has {len(array)} items where {count} are expected")


def malformed(why: str) -> ProtocolError:
    return ProtocolError(f"a store node's answer is malformed: {why}")
