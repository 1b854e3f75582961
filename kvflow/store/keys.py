"""Callers' keys, and the digests that nodes know them by. Digests are on disks, so they never change."""

import functools
import hashlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import xxhash

from ..engine.lowlevel import BLOCK_KEY_MARK, key_digests
from ..errors import InvalidArgumentError
from .wire import KEY, Array

Key = str | bytes

MAX_KEYS = 65536
_MAX_KEY_NBYTES = 1024
_MAX_TOKENS = 1 << 26

# A key from `block_keys` is its block's id, its parent's id, and the mark. `key_digests` knows this too.
_ID_NBYTES = 14
_NO_PARENT = bytes(_ID_NBYTES)


def block_keys(tokens: Any, block_size: int, *, salt: str | bytes = "") -> list[bytes]:
    """Give a 32-byte key for each whole block of `tokens`, which depends on all the tokens up to its end.

    They are the same in every process. `salt` sets apart whatever else changes the KV, such as an adapter.
    Each also names the block before it, so that a store evicts a prompt's tail first.

    Raises:
        InvalidArgumentError: `tokens` is not a flat sequence of at most 2**26 integers, `block_size` is
            not above 0, or `salt` is not text or bytes.
    """
    if operator.length_hint(tokens) > _MAX_TOKENS:
        raise InvalidArgumentError(f"block_keys takes at most {_MAX_TOKENS:,} tokens")
    try:
        ids, size = numpy.asarray(tokens), operator.index(block_size)
        valid = ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size) and size > 0
        chain = hashlib.sha256(salt.encode() if isinstance(salt, str) else salt).digest()
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        raise InvalidArgumentError(
            "block_keys takes a flat list of token ids, a block size above 0, and text as salt"
        )
    names = [_NO_PARENT]
    whole = ids[: len(ids) // size * size].astype("<i8").data
    for start in range(0, len(whole), size):
        chain = hashlib.sha256(chain + whole[start : start + size]).digest()
        names.append(chain[:_ID_NBYTES])
    return [own + parent + BLOCK_KEY_MARK for parent, own in itertools.pairwise(names)]


def digests(namespace: str, keys: Sequence[Key], max_nbytes: int = _MAX_KEY_NBYTES) -> Array:
    if isinstance(keys, str | bytes) or not isinstance(keys, list | Sequence):
        raise InvalidArgumentError(f"keys must be a list of text or bytes, not {type(keys).__name__}")
    if len(keys) > MAX_KEYS:
        raise InvalidArgumentError(f"one call takes at most {MAX_KEYS:,} keys, not {len(keys):,}")
    return numpy.frombuffer(key_digests(scope_of(namespace), list(keys), max_nbytes), KEY)


@functools.lru_cache(maxsize=256)
def scope_of(namespace: str) -> bytes:
    return xxhash.xxh3_128_digest(namespace.encode("utf-8", "surrogatepass"))


class Continuation(NamedTuple):
    """A batch that starts in the middle of a prompt."""

    parent: Array  # The digest of the block before its first.
    length: int  # How many of its keys follow on from that.


def continuation(namespace: str, keys: Sequence[Key]) -> Continuation | None:
    chain: list[bytes] = []
    for key in keys:
        if not (isinstance(key, bytes) and key[2 * _ID_NBYTES :] == BLOCK_KEY_MARK):
            break
        parent = key[_ID_NBYTES : 2 * _ID_NBYTES]
        if parent == _NO_PARENT or (chain and parent != chain[-1]):
            break
        chain += parent, key[:_ID_NBYTES]
    if not chain:
        return None
    return Continuation(digests(namespace, [chain[0] + _NO_PARENT + BLOCK_KEY_MARK]), len(chain) // 2)
