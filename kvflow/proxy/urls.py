"""Workers' URLs and roles, as people type them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from .._util.text import unquoted, words_of
from ..control.address import Address, parse_address
from ..errors import InvalidArgumentError

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, Role] = ("prefill", "decode")

_URL = re.compile(
    r"(dns\+)?(?:(https?)://)?([^/?#@\s]+)((?:/+[\w.~%-]+)*)/*"
    r"(?:[?&]bootstrap_port=(\d{1,5})|[?&]weights=([^?&#\s]+))*",
    re.I | re.A,
)
_ROUTE = re.compile(r"/v1(/(chat/)?completions|/models)?$")


class Url(NamedTuple):
    """Where a server's routes are. `path` is what comes before `/v1`."""

    address: Address
    tls: bool = False
    path: str = ""
    bootstrap_port: int | None = None
    weights: str = ""  # A name for them, in place of what the server says.
    many: bool = False  # It stands for a server at each address that its host resolves to.
    host_name: str = ""  # For one of those, the name that led to it.

    def __str__(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address}{self.path}"

    @property
    def name(self) -> str:
        """`host:port`, where that says it all."""
        return "dns+" * self.many + (str(self) if self.tls or self.path else str(self.address))


def parse_urls(given: Any) -> list[Url]:
    """One worker or several, in text or in a collection of texts."""
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    urls: list[Url] = []
    for item in given if several else [given]:
        # A blank item is passed on whole, to be refused: it is usually a variable that was never set.
        urls += map(parse_url, (isinstance(item, str) and words_of(item)) or [item])
    return urls


def parse_url(text: object, *, here: bool = True) -> Url:
    """`here` says that the text was written on this host, so that a wildcard can stand for it."""
    found = _URL.fullmatch(unquoted(text)) if isinstance(text, str) and len(text) < 1024 else None
    if not found:
        shown = "text with a password" if isinstance(text, str) and "@" in text else f"{text!r:.100}"
        raise InvalidArgumentError(f"expected 'host:port' or an http(s) URL, not {shown}")
    many, scheme, where, path, bootstrap, weights = found.groups()
    tls = (scheme or "").lower() == "https"
    address = parse_address(where, default_port=(443 if tls else 80) if scheme else None)
    if address.wildcard:  # As servers print it.
        if not here:
            raise InvalidArgumentError(f"other hosts cannot reach {text!r}; give an address of this one")
        address = Address("::1" if ":" in address.host else "127.0.0.1", address.port)
    if not address.port or not 0 < int(bootstrap or 1) <= 65535:
        raise InvalidArgumentError(f"{text!r} needs a port from 1 to 65535")
    return Url(
        address, tls, _ROUTE.sub("", path), int(bootstrap) if bootstrap else None, weights or "", bool(many)
    )


def check_role(role: object) -> Role:
    if (name := unquoted(str(role)).lower()) not in ROLES:
        raise InvalidArgumentError(f"a worker is 'prefill' or 'decode', not {role!r:.80}")
    return "prefill" if name == "prefill" else "decode"
