"""Chooses a back end by its URL."""

from .._util.time import seconds
from ..control.trust import is_insecure
from .local import LocalBackend
from .member import Member
from .membership import Membership
from .session import MAX_LEASE, Backend
from .tcp import TcpBackend
from .urls import EtcdUrl, parse_url


def membership_of(url: str | None, secret: bytes, lease: float, *, insecure: bool = False) -> Membership:
    """A new member of the registry at `url`, or of this process's own. It connects when first used."""
    lease = min(seconds(lease, "a lease", positive=True), MAX_LEASE)
    return Member(_backend(url, secret, is_insecure(insecure), lease), lease)


def _backend(url: str | None, secret: bytes, insecure: bool, lease: float) -> Backend:
    if url is None:
        return LocalBackend()
    where = parse_url(url)
    if isinstance(where, EtcdUrl):
        from .etcd import EtcdBackend  # It imports aiohttp, which is slow.

        return EtcdBackend(where, lease)
    return TcpBackend(where, secret, insecure, lease)
