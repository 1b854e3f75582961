"""Reading and writing JSON."""

import functools
from typing import Any

import msgspec

_encode_into = msgspec.json.Encoder().encode_into
_decoder_for = functools.cache(msgspec.json.Decoder)


def decode(data: bytes | msgspec.Raw, schema: Any = Any) -> Any:
    """Whatever is wrong with the text, the error is a ValueError."""
    try:
        return _decoder_for(schema).decode(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def encode(value: object) -> bytes:
    """Not `msgspec.json.encode`, which crashes the process if it cannot allocate a large body."""
    buffer = bytearray()
    _encode_into(value, buffer)
    return bytes(buffer)
