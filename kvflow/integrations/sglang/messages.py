"""What the bootstrap server, prefill's ranks and decode's tell each other."""

from typing import NamedTuple

from msgspec import Struct

from ..._util.schema import Count
from .ranks import Rank


class Failure(NamedTuple):
    cause: str
    aborted: bool = False  # Somebody asked for it, so it is no fault.


class _Message(Struct, tag=True):
    pass


class Member(_Message):
    """From a prefill rank to its bootstrap server."""

    rank: Rank
    address: str
    http_port: int
    identity: str
    layers: dict[str, list[int | str]]  # By cache.


class Placed(_Message):
    """Which data-parallel rank has a room: from that rank to the bootstrap server, and on to who asks."""

    room: int
    dp: Count


class Ask(_Message):
    """To the bootstrap server, for a room's `Placed`, or with no room for the `Roster`."""

    room: int | None = None


class Roster(_Message):
    members: list[Member]


class Want(_Message):
    """From a decode rank that has reserved its pages, to its partners."""

    room: int
    rank: Rank
    ticket: str
    cached_tokens: Count
    pages: Count
    state_rows: dict[str, Count]


class Arrived(_Message):
    """From a decode rank to the first stage of a pipeline, which SGLang asks about all stages."""

    room: int


class Cancel(_Message):
    """From a decode rank that wants nothing more."""

    room: int
    ticket: str | None  # None if it has not reserved.
    failure: Failure


class Refuse(_Message):
    """From a prefill rank that will send nothing more."""

    ticket: str
    failure: Failure


Message = Member | Placed | Ask | Roster | Want | Arrived | Cancel | Refuse
