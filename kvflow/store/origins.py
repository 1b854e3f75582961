"""What a value's key does not say about the cache that put it, and which caches may therefore load it."""

from typing import NamedTuple

from .._util.schema import Schema
from ..errors import InvalidArgumentError


class Origin(NamedTuple):
    names: tuple[str, ...] = ()  # Of caches that hold the same thing. A put gives them only if they matter.
    aliases: int = 0  # A hash of which layers share a tensor, or 0 if none do.

    def check_load(self, value: "Origin") -> None:
        if value.names and set(value.names).isdisjoint(self.names):
            raise InvalidArgumentError(
                f"a block was put by cache {value.names[0]!r}, whose engine has another cache of that "
                "layout, so only a cache of that name may load it; register those with different tags"
            )
        if self.aliases not in (0, value.aliases):
            raise InvalidArgumentError(
                "the destination overlaps itself: it has layers that are the same tensor, and they were "
                "not in the cache that put a block"
            )


PLAIN = Origin()
ORIGIN = Schema("a cache's origin", Origin)
