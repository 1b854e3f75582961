"""What kvflow's own registry and a member tell each other.

A member sends `[verb, key, packed]`: "put", "delete", "watch", "unwatch" and "leave" are answered in order
by `["done", code, text]`, and "beat" by `["beat", "", None]`. The registry also sends
`["listing", prefix, entries]` and `["changes", prefix, entries]`.
"""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from .._util.schema import Schema
from .session import MAX_LEASE
from .table import MAX_NBYTES

PURPOSE = "registry"
MAX_UNREAD_NBYTES = 2 * MAX_NBYTES  # For one member. It leaves room for a listing of every entry.


class Hello(Struct):
    """A member's statement in the handshake. The registry's reply has no fields yet."""

    lease: Annotated[float, Meta(gt=0, le=MAX_LEASE)]


class Request(NamedTuple):
    verb: str
    key: str
    packed: bytes


class Notice(NamedTuple):
    kind: str
    subject: int | str
    body: Any


HELLO = Schema("the member's hello", Hello)
REQUEST = Schema("the member's request", Request)
NOTICE = Schema("the registry's message", Notice)
LISTING = Schema("the registry's listing", dict[str, bytes])
CHANGES = Schema("the registry's list of changes", dict[str, bytes | None])
