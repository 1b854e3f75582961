"""Chooses a registry's driver by its URL."""

from functools import partial

from .._util.time import seconds
from ..control.trust import Trust
from . import local, tcp
from .membership import Membership
from .session import MAX_LEASE
from .urls import EtcdUrl, parse_url


def membership_of(url: str | None, trust: Trust, lease: float) -> Membership:
    """A new member of the registry at `url`, or of this process's own. It connects when first used."""
    lease = min(seconds(lease, "a lease", positive=True), MAX_LEASE)
    if url is None:
        return Membership("this process's registry", local.connect, lease)
    where = parse_url(url)
    if isinstance(where, EtcdUrl):
        from .etcd import EtcdDriver  # It imports aiohttp, which is slow.

        return Membership(f"the registry at {where}", EtcdDriver(where, lease).connect, lease)
    connect = partial(tcp.connect, where, trust, lease)
    return Membership(f"the registry at tcp://{where}", connect, lease)
