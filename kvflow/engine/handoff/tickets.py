"""Tickets: text that names one engine's run, and one of its offers or reservations."""

import functools
import re
import secrets
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

from ..._util.sizes import at_most
from ...control.address import Address, parse_address
from ...errors import InvalidArgumentError, KVFlowError
from ..settings import check_name

Tickets = str | Iterable[str]

_MAX_TICKETS = 4096
_ENDPOINT = r"[0-9a-f]{16}@[^/\s]{0,300}"
# A key that the engine generated starts with "!", which quoting keeps out of callers' keys.
_TICKET = re.compile(rf"kvflow:({_ENDPOINT})/(![0-9a-f]{{24}}|[A-Za-z0-9_.~%-]{{1,3060}})")


class Ticket(NamedTuple):
    incarnation: str
    address: Address | None  # None if its issuer was not listening.
    key: bytes


def quoted_key(key: str | None) -> str:
    """A key as tickets and the wire have it. None gives a new, random one."""
    return f"!{secrets.token_hex(12)}" if key is None else quote(check_name(key, "a key"), safe="")


def format_ticket(endpoint: str, quoted: str) -> str:
    return f"kvflow:{endpoint}/{quoted}"


def ticket(endpoint: str, key: str) -> str:
    """Give the ticket of the offer or reservation that `endpoint` makes, now or later, under `key`.

    `endpoint` is the issuing engine's `endpoint`. This is a pure function: it contacts nobody, and holds no
    blocks. A `fetch` or `deliver` with a ticket that has not been issued yet waits for it, until its timeout.

    Raises:
        InvalidArgumentError: `endpoint` is no engine's endpoint, or `key` is not text of 1 to 255 characters.
    """
    try:
        _parse_endpoint(endpoint if isinstance(endpoint, str) else "")
    except InvalidArgumentError:
        raise InvalidArgumentError(f"expected an engine's `endpoint`, not {endpoint!r:.300}") from None
    return format_ticket(endpoint, quote(check_name(key, "a key"), safe=""))


# A few issuers come again and again, and parsing an address costs as much as a round trip.
@functools.lru_cache(maxsize=1024)
def _parse_endpoint(text: str) -> tuple[str, Address | None]:
    if not re.fullmatch(_ENDPOINT, text):
        raise InvalidArgumentError("it is no endpoint")
    incarnation, _, address = text.partition("@")
    return incarnation, parse_address(address) if address else None


def parse_ticket(text: object) -> Ticket:
    found = _TICKET.fullmatch(text.strip()) if isinstance(text, str) else None
    if not found:
        shown, slash, _ = f"{text!r:.80}".partition("/")  # Its key may be a real one.
        raise InvalidArgumentError(
            f"a ticket is malformed: {shown}{slash and '...'} is not from offer, reserve or ticket"
        )
    try:
        return Ticket(*_parse_endpoint(found[1]), found[2].encode())
    except InvalidArgumentError as error:
        raise error._during("a ticket is malformed") from error.__cause__


def parse_tickets(tickets: object) -> tuple[dict[Ticket, str], list[KVFlowError]]:
    """Give a call's good tickets in order, each with what errors call it, and the errors of the bad ones."""
    given = (
        (tickets,)
        if isinstance(tickets, (str, bytes)) or not isinstance(tickets, Iterable)
        else at_most(_MAX_TICKETS, tickets, "tickets in one call")
    )
    if not given:
        raise InvalidArgumentError(f"a call takes 1 to {_MAX_TICKETS:,} tickets, not 0")
    good: dict[Ticket, str] = {}
    errors: list[KVFlowError] = []
    for number, text in enumerate(given):
        label = "the ticket" if len(given) == 1 else f"ticket {number}"
        try:
            if good.setdefault(parse_ticket(text), label) != label:
                raise InvalidArgumentError("there is an overlap: a ticket is named twice")
        except InvalidArgumentError as error:
            errors.append(error)
    return good, errors
