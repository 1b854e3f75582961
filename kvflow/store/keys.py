"""Callers' keys, and the digests that nodes know them by."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy
import xxhash

from ..errors import InvalidArgumentError
from ..memory.layout import Layout

Key = str | bytes

MAX_KEYS = 65536
_MAX_KEY_NBYTES = 1024
_MAX_TOKENS = 1 << 26


def block_keys(tokens: Any, block_size: int, *, salt: str | bytes = "") -> list[bytes]:
    """Give a 32-byte key for each whole block of `tokens`, which depends on all the tokens up to its end.

    They are the same in every process. `salt` sets apart whatever else changes the KV, such as an adapter.

    Raises:
        InvalidArgumentError: `tokens` is not a flat sequence of at most 2**26 integers, `block_size` is
            not above 0, or `salt` is not text or bytes.
    """
    if operator.length_hint(tokens) > _MAX_TOKENS:
        raise InvalidArgumentError(f"block_keys takes at most {_MAX_TOKENS:,} tokens")
    try:
        ids, size = numpy.asarray(tokens), operator.index(block_size)
        valid = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size) and size > 0
        key = hashlib.sha256(salt.encode() if isinstance(salt, str) else salt).digest()
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        raise InvalidArgumentError(
            "block_keys takes a flat list of token ids, a block size above 0, and text as salt"
        )
    keys = []
    for block in ids[: len(ids) // size * size].astype("<i8").reshape(-1, size):
        keys.append(key := hashlib.sha256(key + block.tobytes()).digest())
    return keys


def encoded(keys: Sequence[Key]) -> list[bytes]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Sequence):
        raise InvalidArgumentError(f"keys must be a list of text or bytes, not {type(keys).__name__}")
    if len(keys) > MAX_KEYS:
        raise InvalidArgumentError(f"one call takes at most {MAX_KEYS:,} keys, not {len(keys):,}")
    found = [key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key for key in keys]
    if not (
        set(map(type, found)) <= {bytes} and all(found) and max(map(len, found), default=0) <= _MAX_KEY_NBYTES
    ):
        for key in found:
            if not (isinstance(key, bytes) and 0 < len(key) <= _MAX_KEY_NBYTES):
                raise InvalidArgumentError(
                    f"a key is text or bytes, of 1 to {_MAX_KEY_NBYTES:,} bytes, not {key!r:.80}"
                )
    return found


def check_named(namespace: str, layout: Layout) -> None:
    if namespace == "default" and not layout.tag:
        raise InvalidArgumentError(
            "blocks need their model named, or two models of one shape would load each other's KV; "
            "give the store a namespace=, or register the cache with a tag="
        )


def digests(namespace: str, layout: Layout | None, keys: list[bytes]) -> list[bytes]:
    if layout:
        check_named(namespace, layout)
    return list(map(xxhash.xxh3_128_digest, map(scope_of(namespace, layout).__add__, keys)))


@functools.lru_cache(maxsize=256)
def scope_of(namespace: str, layout: Layout | None) -> bytes:
    return xxhash.xxh3_128_digest(msgpack.packb([namespace, layout]))
