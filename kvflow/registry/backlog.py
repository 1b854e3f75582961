"""What a registry's members have not read, taken together."""

import contextlib
from collections.abc import Iterator

from .channel import Channel

_MAX_BACKLOG_NBYTES = 1 << 30
# Adding it up visits every member.
_NBYTES_BETWEEN_CHECKS = 16 << 20


class Backlog:
    """The limit for one member, times the members, is more than a host has."""

    def __init__(self) -> None:
        self._channels: set[Channel] = set()
        self._unchecked_nbytes = 0

    @contextlib.contextmanager
    def counting(self, channel: Channel) -> Iterator[None]:
        channel.wrote = self._wrote
        self._channels.add(channel)
        try:
            yield
        finally:
            self._channels.remove(channel)

    def make_room(self) -> None:
        """Drop the member that is furthest behind, if any is."""
        furthest = max(self._channels, key=lambda channel: channel.unsent_nbytes, default=None)
        if furthest and furthest.behind:
            furthest.cut()

    def _wrote(self, nbytes: int) -> None:
        self._unchecked_nbytes += nbytes
        if self._unchecked_nbytes >= _NBYTES_BETWEEN_CHECKS:
            self._unchecked_nbytes = 0
            self._keep_to_the_limit()

    def _keep_to_the_limit(self) -> None:
        total = 0
        for channel in sorted(self._channels, key=lambda channel: channel.unsent_nbytes):
            total += channel.unsent_nbytes
            if total > _MAX_BACKLOG_NBYTES:
                channel.cut()
