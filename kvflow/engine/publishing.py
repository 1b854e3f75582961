"""The address that an engine tells its peers."""

from ..control.address import Address, outward_hosts
from ..errors import InvalidArgumentError
from ..registry.routes import RegistryRoute


def published_address(
    asked: Address, bound: Address, advertised: Address | None, route: RegistryRoute
) -> Address:
    """Refuses one that the engine's fleet could not reach, or that would be a guess."""
    if advertised:
        address = Address(advertised.host, advertised.port or bound.port)
        if bound.loopback and not (advertised.loopback or advertised.port):
            raise InvalidArgumentError(
                f"advertise names {advertised.host}, but the engine listens only on loopback, at {bound}; "
                "listen on that host or on 0.0.0.0, or advertise the port of whatever forwards to it"
            )
    else:
        host, *others = outward_hosts(bound, route.source)
        if others and asked.own_name:
            host = asked.host
        elif others:
            raise InvalidArgumentError(
                f"this host has several addresses ({', '.join([host, *others])}) and no default route, so "
                "it cannot tell which one peers reach; listen on that one, or name it in advertise"
            )
        address = Address(host, bound.port)
    if address.loopback and route.leaves_host:
        remedy = "advertise" if advertised else "listen on"
        raise InvalidArgumentError(
            f"the registry is on another host, and no other host can reach {address}, which is loopback; "
            f"{remedy} {route.source}, the address that faces the registry"
        )
    return address
