"""Bounds what a registry's members have not read, for each and for all together."""

from collections.abc import Collection

from ..control.stream import MessageStream
from ..errors import CapacityError
from .messages import MAX_UNREAD_NBYTES

_MAX_BACKLOG_NBYTES = 1 << 30
# Adding it up visits every member, so it is not done for each message.
_NBYTES_BETWEEN_CHECKS = 16 << 20
_BEHIND = "it is too far behind in reading"


class Backlog:
    """A member that is too far behind is dropped. It reconnects, and gets a new listing."""

    def __init__(self, members: Collection[MessageStream]) -> None:
        self._members = members
        self._unchecked_nbytes = 0

    def send(self, stream: MessageStream, packed: bytes) -> None:
        if stream.unsent_nbytes + len(packed) > MAX_UNREAD_NBYTES:
            return stream.abort(CapacityError(_BEHIND))
        stream.send(packed)
        self._unchecked_nbytes += len(packed)
        if self._unchecked_nbytes >= _NBYTES_BETWEEN_CHECKS:
            self._unchecked_nbytes = 0
            self._drop_furthest_behind()

    def _drop_furthest_behind(self) -> None:
        total = 0
        for stream in sorted(self._members, key=lambda stream: stream.unsent_nbytes):
            total += stream.unsent_nbytes
            if total > _MAX_BACKLOG_NBYTES:
                stream.abort(CapacityError(_BEHIND))
