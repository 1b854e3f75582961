"""What a condition sets up."""

from collections.abc import Sequence
from dataclasses import dataclass, field


class UnavailableError(Exception):
    """The machine, or this user's rights on it, do not allow a condition."""


@dataclass(frozen=True)
class Stage:
    options: dict[str, str] = field(default_factory=dict)
    # The commands that the initiator and the target are started through. Each ends in an exec.
    wrappers: tuple[Sequence[str], Sequence[str]] = (), ()
    namespaces: Sequence[str] = ()  # the files of the two networks, for a program that enters them itself
