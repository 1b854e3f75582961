"""What a key and a value may be, in every kind of registry."""

from typing import Any

import msgpack

from ..errors import InvalidArgumentError

MAX_KEY_NBYTES = 2 << 10
MAX_VALUE_NBYTES = 16 << 10


def check_key(key: object, *, prefix: bool = False) -> None:
    if isinstance(key, str):
        key = key[: MAX_KEY_NBYTES + 1]  # Encoding and quoting it would copy it all.
    try:
        valid = isinstance(key, str) and (prefix or key) and len(key.encode()) <= MAX_KEY_NBYTES
    except UnicodeEncodeError:
        valid = False
    if not valid:
        what = "prefix is text of 0" if prefix else "key is text of 1"
        raise InvalidArgumentError(f"a registry {what} to {MAX_KEY_NBYTES:,} bytes, not {key!r:.100}")


def pack_value(value: object) -> bytes:
    # Packing copies it, so what is plainly too large is refused first.
    if isinstance(value, bytes | bytearray | str | list | tuple | dict) and len(value) > MAX_VALUE_NBYTES:
        raise InvalidArgumentError(f"a registry value takes at most 16 KiB, not {len(value):,} bytes or more")
    try:
        packed: bytes = msgpack.packb(value)
        unpack_value(packed)  # A tuple as a map's key packs, but cannot be read back.
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"a registry value must be a msgpack value: {error}") from error
    if len(packed) > MAX_VALUE_NBYTES:
        raise InvalidArgumentError(f"a registry value takes at most 16 KiB, not {len(packed):,} bytes")
    return packed


def unpack_value(packed: bytes) -> Any:
    return msgpack.unpackb(packed, strict_map_key=False)
