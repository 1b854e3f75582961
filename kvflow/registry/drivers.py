"""Chooses a registry's driver by its URL."""

from .._util.time import seconds
from ..control.trust import is_insecure
from .local import LocalDriver
from .membership import Membership
from .session import MAX_LEASE, Driver
from .tcp import TcpDriver
from .urls import EtcdUrl, parse_url


def membership_of(url: str | None, secret: bytes, lease: float, *, insecure: bool = False) -> Membership:
    """A new member of the registry at `url`, or of this process's own. It connects when first used."""
    lease = min(seconds(lease, "a lease", positive=True), MAX_LEASE)
    return Membership(_driver(url, secret, is_insecure(insecure), lease), lease)


def _driver(url: str | None, secret: bytes, insecure: bool, lease: float) -> Driver:
    if url is None:
        return LocalDriver()
    where = parse_url(url)
    if isinstance(where, EtcdUrl):
        from .etcd import EtcdDriver  # It imports aiohttp, which is slow.

        return EtcdDriver(where, lease)
    return TcpDriver(where, secret, insecure, lease)
