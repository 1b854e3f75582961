"""Text as it arrives from a shell or a configuration file."""

import re

_SEPARATOR = re.compile(r"[\s,;]+")
# The brackets of a list in JSON or YAML. Those of an IPv6 address have nothing else inside.
_LIST = re.compile(r"\[(?![\da-f:.]*:[\da-f.]*:[\da-f:.]*(?:%[\w.-]+)?\])(.*)\]", re.I | re.S)


def unquoted(text: str) -> str:
    """Without the spaces and the pair of quotes around it, which `docker --env-file` and others pass on."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def words_of(text: str) -> list[str]:
    """The items of a list that has commas, semicolons or spaces between them."""
    text = unquoted(text)
    inner = found[1] if (found := _LIST.fullmatch(text)) else text
    return [word for each in _SEPARATOR.split(inner) if (word := each.strip("'\""))]
