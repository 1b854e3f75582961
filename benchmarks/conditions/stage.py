"""What a condition sets up."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvflow.errors import KVFlowError


class UnavailableError(KVFlowError):
    """The machine, or this user's rights on it, do not allow a condition or a row.

    It is a `KVFlowError` so that a driver's process can raise it.
    """


@dataclass(frozen=True)
class Stage:
    options: dict[str, str] = field(default_factory=dict)
    # The commands that the initiator and the target are started through. Each ends in an exec.
    wrappers: tuple[Sequence[str], Sequence[str]] = (), ()
    namespaces: Sequence[str] = ()  # the files of the two networks, for a program that enters them itself
