"""Switches, as people write them."""

from ..errors import InvalidArgumentError
from .text import unquoted

_ON, _OFF = ("1", "true", "yes", "on", "enable"), ("0", "false", "no", "off", "disable")  # As in Mooncake.
_WORDS = dict.fromkeys(_ON, True) | dict.fromkeys(_OFF, False)


def is_on(value: object, what: str, *, default: bool = False) -> bool:
    """Read a bool, a number or a word, in any case and in quotes or not. None or blank gives `default`."""
    if value is None or not (word := unquoted(str(value))):
        return default
    if (state := _WORDS.get(word.lower())) is None:
        raise InvalidArgumentError(
            f"{what} must be true or false (or 1 or 0, yes or no, on or off), not {value!r:.80}"
        )
    return state
