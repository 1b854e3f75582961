"""What an original has and kvflow cannot serve. It is left out, so that a program's probe sees the truth."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import NoReturn

from ._failures import log

Reasons = Mapping[str, str]  # By a regular expression for the names.


class AbsentError(AttributeError, NotImplementedError):
    """`hasattr` takes it for a missing attribute, and a program that goes ahead learns why."""


def refuse(feature: str, why: str) -> NoReturn:
    """For an option that is switched on, and cannot be."""
    raise NotImplementedError(_message(feature, why))


def absent_members(reasons: Reasons) -> Callable[[object, str], NoReturn]:
    """A class's `__getattr__`."""

    def missing(self: object, name: str) -> NoReturn:
        if why := _reason(reasons, name):
            raise AbsentError(_message(name, why))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    return missing


def absent_names(module: str, reasons: Reasons) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def missing(name: str) -> NoReturn:
        if why := _reason(reasons, name):
            # `from module import name` puts its own error in the place of this one.
            _log_once(_message(name, why))
            raise AbsentError(_message(name, why))
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def _reason(reasons: Reasons, name: str) -> str | None:
    return next((why for names, why in reasons.items() if re.fullmatch(names, name)), None)


def _message(feature: str, why: str) -> str:
    return f"kvflow does not support {feature}: {why}"


@functools.cache
def _log_once(message: str) -> None:
    log.warning("%s", message)
