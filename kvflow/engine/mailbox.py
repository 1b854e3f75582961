"""Small messages between peers."""

import asyncio
import contextlib
from collections import deque
from typing import Any

import msgpack
import numpy

from .._native import Core
from .._util.time import deadline
from ..errors import InvalidArgumentError, ProtocolError
from .peer import Peer

_MAX_MESSAGE_NBYTES = 1 << 20
_SIZED = (bytes, bytearray, memoryview, str, list, tuple, dict)


def _unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, strict_map_key=False)


def _plain(value: object) -> object:
    if isinstance(value, numpy.integer | numpy.floating | numpy.bool_):
        return value.item()
    raise TypeError(f"cannot send a {type(value).__name__}")


def pack_message(value: object) -> bytes:
    # Packing copies it, so what is plainly too large is refused first.
    if isinstance(value, _SIZED) and len(value) > _MAX_MESSAGE_NBYTES:
        raise InvalidArgumentError(
            f"a message takes at most 1 MiB, not {len(value):,} bytes or more; use a region"
        )
    try:
        packed: bytes = msgpack.packb(value, default=_plain)
        if len(packed) <= _MAX_MESSAGE_NBYTES:
            _unpack(packed)  # A tuple as a key packs, but cannot be read back.
            return packed
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgumentError(f"a message must be a msgpack value: {error}") from error
    raise InvalidArgumentError(f"a message takes at most 1 MiB, not {len(packed):,} bytes; use a region")


class Mailbox:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._messages: deque[tuple[Peer, bytes]] = deque()
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._messages)

    def put(self, peer: Peer, packed: bytes) -> None:
        self._messages.append((peer, packed))
        self._changed.set()

    async def get(self, timeout: float) -> tuple[Peer, Any]:
        async with deadline(timeout, lambda: "waiting for a message"):
            while not self._messages:
                self._core.check()
                self._changed.clear()
                await self._changed.wait()
        peer, packed = self._messages.popleft()
        self._core.collected(len(packed))
        try:
            return peer, _unpack(packed)
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"peer {peer.name!r} sent a message that is not msgpack") from error

    def close(self) -> None:
        self._messages.clear()
        with contextlib.suppress(RuntimeError):  # A receiver's loop was closed first.
            self._changed.set()
