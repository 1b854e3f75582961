"""The fields of etcd's replies that kvflow reads. The gateway leaves out any that is zero or empty."""

from typing import Annotated

from msgspec import Meta, Struct, field


class Header(Struct):
    revision: int = 0


class Entry(Struct):
    key: bytes
    value: bytes = b""
    mod_revision: int = 0


class Event(Struct):
    kv: Entry
    type: str = "PUT"


class Reply(Struct):
    header: Header = field(default_factory=Header)
    token: Annotated[str, Meta(pattern=r"\A[!-~]*\Z")] = ""  # It goes into an HTTP header.
    lease: str | None = field(default=None, name="ID")
    ttl: int = field(default=0, name="TTL")
    succeeded: bool = False
    kvs: tuple[Entry, ...] = ()
    more: bool = False
    events: tuple[Event, ...] = ()
    compact_revision: int = 0
    canceled: bool = False
    cancel_reason: str = "the watch was cancelled"
