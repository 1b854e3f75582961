"""The calls on a node, as bytes. `_native/store/` is the other end, and docs/protocol.md lists them."""

import struct
from enum import IntEnum
from typing import Any

import numpy
from numpy.typing import NDArray

from ..engine.lowlevel import join_fields, split_fields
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
# How much of a draft its writer has written.
GIVEN_UP, PART, WHOLE = range(3)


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
    RESERVE = 17
    SETTLE = 18
    SPOIL = 19


# The numbers that each call begins with. Its arrays follow.
_CODES = {
    Verb.LOOK_UP: "B",
    Verb.READ: "BddQ",
    Verb.WRITE: "QddQQ",
    Verb.REMOVE: "Q",
    Verb.COMMIT: "Q",
    Verb.DESCRIBE: "Q",
    Verb.LEASED: "d",
    Verb.LABELS: "IQ",
    Verb.SCAN: "IB",
    Verb.UNHEARD: "QQ",
    Verb.APPLY: "dQ",
    Verb.CLEAR: "Id",
    Verb.SET_STATE: "BBBd",
    Verb.RESERVE: "BddB",
    Verb.SETTLE: "QQ",
}
_NUMBERS = {verb: struct.Struct("<B" + _CODES.get(verb, "")) for verb in Verb}


def request(verb: Verb, numbers: tuple[float, ...] = (), *arrays: Array | bytes) -> bytes:
    """All of a call but the name of its node."""
    return _NUMBERS[verb].pack(verb, *numbers) + join_fields(arrays)


def parse(answer: bytes, *dtypes: Any, start: int = 0) -> list[Any]:
    """An answer's fields: each an array of that dtype, or bytes."""
    try:
        fields = zip(split_fields(answer, start), dtypes, strict=True)
        return [field if dtype is bytes else numpy.frombuffer(field, dtype) for field, dtype in fields]
    except ValueError as error:
        raise malformed(str(error)) from None


def check_lengths(count: int, *arrays: Any) -> None:
    for array in arrays:
        if len(array) != count:
            raise malformed(f"it has {len(array)} items where {count} are expected")


def malformed(why: str) -> ProtocolError:
    return ProtocolError(f"a store node's answer is malformed: {why}")
