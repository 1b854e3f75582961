"""Switches, as people write them."""

from .errors import InvalidArgumentError

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def is_on(value: object, what: str, *, default: bool = False) -> bool:
    """Read a bool, a number or a word, in any case and in quotes or not. None or blank gives `default`."""
    word = "" if value is None else str(value).strip()
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        word = word[1:-1].strip()
    if not word:
        return default
    if (state := _WORDS.get(word.lower())) is None:
        raise InvalidArgumentError(
            f"{what} must be true or false (or 1 or 0, yes or no, on or off), not {value!r:.80}"
        )
    return state
