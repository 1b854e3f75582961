"""Tickets: text that names one engine's run, and one of its offers or reservations."""

import re
import secrets
from typing import NamedTuple
from urllib.parse import quote

from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError
from ..settings import check_name

_ENDPOINT = r"([0-9a-f]{16})@([^/\s]{0,300})"
# A key that the engine drew starts with "!", which quoting keeps out of callers' keys.
_TICKET = re.compile(rf"kvflow:{_ENDPOINT}/(![0-9a-f]{{24}}|[A-Za-z0-9_.~%-]{{1,3060}})")


class Ticket(NamedTuple):
    incarnation: str
    address: Address | None  # None if its issuer was not listening.
    key: bytes


def endpoint_of(incarnation: str, address: str | None) -> str:
    return f"{incarnation}@{address or ''}"


def spelled_key(key: str | None) -> str:
    return f"!{secrets.token_hex(12)}" if key is None else quote(check_name(key, "a key"), safe="")


def spelled_ticket(endpoint: str, spelled: str) -> str:
    return f"kvflow:{endpoint}/{spelled}"


def ticket(endpoint: str, key: str) -> str:
    """The ticket of the offer or reservation that `endpoint` makes, now or later, under `key`."""
    if not _is_endpoint(endpoint):
        raise InvalidArgumentError(f"expected an engine's `endpoint`, not {endpoint!r:.300}")
    return spelled_ticket(endpoint, spelled_key(check_name(key, "a key")))


def _is_endpoint(text: object) -> bool:
    found = re.fullmatch(_ENDPOINT, text) if isinstance(text, str) else None
    try:
        return bool(found and (not found[2] or parse_address(found[2])))
    except InvalidArgumentError:
        return False


def parse_ticket(text: object) -> Ticket:
    found = _TICKET.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        shown, slash, _ = f"{text!r:.80}".partition("/")  # Its key may be a real one.
        raise InvalidArgumentError(
            f"a ticket is malformed: {shown}{slash and '...'} is not from offer, reserve or ticket"
        )
    incarnation, address, key = found.groups()
    try:
        return Ticket(incarnation, parse_address(address) if address else None, key.encode())
    except InvalidArgumentError as error:
        raise error._during("a ticket is malformed") from error.__cause__
