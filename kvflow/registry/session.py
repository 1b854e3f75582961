"""What each kind of registry implements. `Membership` adds the retries, and remembers what to restore."""

from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol

from .view import CachedView

MAX_LEASE = 86400.0
BEATS_PER_LEASE = 3


class Session(Protocol):
    """One connection to a registry. Its requests come one at a time, while `run` runs."""

    @property
    def resumed(self) -> bool:
        """Whether it has taken over an earlier session's lease, so that the member was listed throughout."""

    async def run(self) -> NoReturn:
        """Keep the lease and feed the views. Raises KVFlowError once contact is lost."""

    async def put(self, key: str, packed: bytes) -> None:
        """Returns once this session's views show it."""

    async def delete(self, key: str) -> None:
        """Leaves alone a key that another member has taken over."""

    async def watch(self, view: CachedView) -> None:
        """Load the view, and keep it up to date in place of any other with its prefix."""

    async def unwatch(self, prefix: str) -> None: ...

    async def leave(self) -> None:
        """Drop all of this member's entries."""

    async def aclose(self) -> None: ...


# Tries once. A plain PeerLostError says that trying again may work.
Connect = Callable[[], Awaitable[Session]]
