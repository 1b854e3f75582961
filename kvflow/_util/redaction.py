"""Takes tickets and passwords out of text, wherever they were passed by mistake or quoted by a peer."""

import re

_WORD = re.compile(r"""[^\s'"]+""")
_TICKET = re.compile(r"[0-9a-f]{16}@[^/@]{0,300}/")
_HOST_AND_PORT = re.compile(r"[\w.:\[\]-]{1,300}:\d")


def redacted(text: str) -> str:
    return _WORD.sub(_redacted_word, text) if "@" in text else text


def _redacted_word(found: re.Match[str]) -> str:
    word = found[0]
    if _TICKET.search(word):
        return "<ticket>"
    before, _, place = word.rpartition("@")
    scheme, separator, _ = before.partition("://")
    if separator:
        return f"{scheme}://***@{place}"
    return f"***@{place}" if ":" in before and _HOST_AND_PORT.match(place) else word
