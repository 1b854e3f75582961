"""Registry URLs. No message here quotes one: a malformed URL may have its password anywhere."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from .._util.text import unquoted
from ..control.address import Address, parse_address
from ..errors import InvalidArgumentError

_FORMS = "tcp://host:port, etcd://host:port[,host:port...][/prefix] or etcds://..."
_TLS_FILES = ("ca", "cert", "key")
# etcd's own tools put commas between endpoints, and give each a scheme. Mooncake puts semicolons.
_SEPARATOR = re.compile(r"/?\s*[,;]\s*")
_ENDPOINT_SCHEME = re.compile(r"(\A|[,;])\s*(?:etcd|http)(s?)://", re.I)


@dataclass(frozen=True)
class EtcdUrl:
    endpoints: tuple[Address, ...]
    prefix: str
    tls: bool
    files: dict[str, str]
    user: str
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"{'etcds' if self.tls else 'etcd'}://{','.join(map(str, self.endpoints))}{self.prefix[:-1]}"


def parse_url(url: object) -> Address | EtcdUrl:
    if not isinstance(url, str):
        raise InvalidArgumentError(f"a registry is a URL ({_FORMS}), not {type(url).__name__}")
    if not (text := unquoted(url)).isprintable():
        raise InvalidArgumentError("a registry's URL has a character that cannot be printed")
    scheme, separator, rest = text.partition("://")
    if not separator:
        scheme, rest = "tcp", text
    if scheme.lower() == "tcp":
        if _SEPARATOR.search(rest):
            raise InvalidArgumentError(f"only etcd has several endpoints; write {_FORMS}")
        return _endpoint(rest.removesuffix("/"))
    if scheme.lower() in ("etcd", "etcds"):
        return _etcd(rest, tls=scheme.lower() == "etcds")
    named = f" {scheme!r}" if scheme.isalnum() else ""
    raise InvalidArgumentError(f"a registry's URL has an unknown scheme{named}; write {_FORMS}")


def _endpoint(text: str) -> Address:
    try:
        address = parse_address(text)
    except InvalidArgumentError:
        address = None
    if address is None or address.port == 0 or address.wildcard:
        raise InvalidArgumentError(
            "a registry's URL needs a host that is not a wildcard and a port from 1 to 65535, with IPv6 in "
            f"brackets as in '[::1]:2379'; write {_FORMS}"
        )
    return address


def _etcd(text: str, *, tls: bool) -> EtcdUrl:
    # The last "@", so that no part of a password is ever taken for a host or a prefix.
    credentials, has_credentials, text = text.rpartition("@")
    user, _, password = credentials.partition(":")
    if has_credentials and not (user and password and "/" not in user):
        raise InvalidArgumentError("etcd's credentials are written 'user:password@'; any later '@' is '%40'")
    text, _, query = text.partition("?")
    endpoints, path = _endpoints_and_path(text, tls)
    return EtcdUrl(
        endpoints=endpoints,
        prefix=f"/{unquote(path).strip('/') or 'kvflow'}/",
        tls=tls,
        files=_tls_files(query, tls),
        user=unquote(user),
        password=unquote(password),
    )


def _endpoints_and_path(text: str, tls: bool) -> tuple[tuple[Address, ...], str]:
    if any(bool(secure) != tls for _, secure in _ENDPOINT_SCHEME.findall(text)):
        raise InvalidArgumentError("etcd's endpoints are all https://, after etcds://, or all without TLS")
    # A slash that only ends an endpoint does not begin the prefix.
    hosts, *path = re.split(r"/(?!\s*[,;])", _ENDPOINT_SCHEME.sub(r"\1", text), maxsplit=1)
    listed = [host for host in _SEPARATOR.split(hosts) if host] or [hosts]
    return tuple(map(_endpoint, listed)), "".join(path)


def _tls_files(query: str, tls: bool) -> dict[str, str]:
    options = (option.partition("=") for option in query.split("&") if option)
    files = {name: unquote(path) for name, _, path in options}
    if any(name not in _TLS_FILES or not path for name, path in files.items()):
        raise InvalidArgumentError("the options of an etcds:// URL are ca=, cert= and key=, each a path")
    if files and not tls:
        raise InvalidArgumentError("ca=, cert= and key= need etcds://; etcd:// does not use TLS")
    if "key" in files and "cert" not in files:
        raise InvalidArgumentError("an etcds:// URL with key= needs cert= too")
    return files
