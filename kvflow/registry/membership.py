"""What a registry offers its members, whichever kind it is."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

# Entries under one prefix, by the rest of their key.
View = Mapping[str, Any]


class Membership(Protocol):
    """One member's use of a registry. It reconnects by itself. Callers bound the waits by cancelling."""

    # Whether the views are being kept current. While they are not, its lease may end unnoticed.
    in_touch: bool
    # Called when contact is lost, and again when it is regained, before anything is published again.
    on_gap: set[Callable[[], None]]

    async def publish(self, key: str, value: Any) -> None:
        """Hold a msgpack value under `key` while this member lives, through restarts of the registry.

        It returns once the registry has it and this member's own watches show it. One that fails or is
        cancelled is undone. Give each member its own keys: of two that publish one, the later takes it over.
        """

    async def withdraw(self, key: str) -> None:
        """Stop holding `key`. If the registry is down, this does not wait: the lease runs out."""

    async def watch(self, prefix: str, changed: Callable[[View], None]) -> Callable[[], None]:
        """Call `changed` with the whole view: before this returns, then after changes. Gives a way to stop.

        While the registry is down, the last view stands. After it has lost its state, entries stay for one
        lease, which is the time that their members have to come back.
        """

    async def close(self) -> None:
        """Withdraw everything, and let go of every task and connection."""
