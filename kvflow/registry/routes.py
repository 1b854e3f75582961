"""Where a registry lies, seen from this host."""

from ..control.address import Address, host_towards
from ..errors import PeerLostError
from .urls import EtcdUrl, parse_url


def host_facing(registry: str | None) -> str:
    """This host's address on its route to a registry, which the other members can be expected to reach.

    It is loopback with no registry, or one that is reached by loopback. A name blocks to be resolved.
    """
    if registry is None:
        return "127.0.0.1"
    where, hosts, trouble = parse_url(registry), [], None
    for endpoint in where.endpoints if isinstance(where, EtcdUrl) else [where]:
        try:
            hosts.append(host_towards(endpoint))
        except OSError as error:
            trouble = error.strerror
    if not hosts:
        raise PeerLostError(f"this host has no route to the registry at {where}: {trouble}")
    return min(hosts, key=lambda host: Address(host, 0).loopback)
