"""Writing JSON."""

import msgspec

_encode_into = msgspec.json.Encoder().encode_into


def encode(value: object) -> bytes:
    """Not `msgspec.json.encode`, which crashes the process if there is no memory for its output to grow."""
    buffer = bytearray()
    _encode_into(value, buffer)
    return bytes(buffer)
