"""The native core. Nothing here is public."""

from enum import IntEnum, IntFlag

from .binding import *  # noqa: F403


class Access(IntFlag):
    """Mirrors `Access` in core/grant.h."""

    PRIVATE = 0
    READ = 1
    WRITE = 2


class Call(IntEnum):
    """Mirrors `Call` in core/channel.h."""

    MESSAGE = 0
    QUERY = 1
    CLAIM = 2
    ARRIVED = 3
    WAIVE = 4
    RENEW = 5
    STORE = 7
    STORE_CLAIM = 8


class Coverage(IntEnum):
    """Mirrors `Endpoint::Coverage` in backends/backend.h."""

    NONE = 0
    SOME = 1
    ALL = 2


class ReleaseReason(IntEnum):
    """Mirrors `ReleaseReason` in handoff/messages.h."""

    DECLINED = 0
    FETCH_FAILED = 1
    DELIVERY_FAILED = 2


class Event(IntEnum):
    """Mirrors `Event::Kind` in core/events.h."""

    MESSAGE = 2
    QUERY = 3
    UNLINKED = 4
    LAYER = 5
    NOTICE = 6
    FAILED = 7
    EXPIRED = 8
    WARNED = 9
